"""Fetches the rows of shards in a store before they are needed, and checks each against the index."""

import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from .cache import RowCache
from .index import StoredShard
from .transport import Request

_MOST_BYTES_AHEAD, _MOST_ROWS_AHEAD = 2**28, 2**13
_MOST_BYTES_A_REQUEST = 2**22


@dataclass(slots=True)
class _Row:
    """Where a row lies, and once it is begun, where its bytes come from."""

    shard: int
    start: int
    stop: int
    checksum: int | None
    cached: bytes | None = None
    request: Request | None = None
    """It may hold neighbouring rows too."""
    offset: int = 0
    """In the request's answer."""


# The rows that each reader has begun, and those that wait for room. They are kept apart from the readers,
# which are pickled for workers. A forked process starts without any, since it lacks the thread that fetches.
_windows: WeakKeyDictionary["StoredRows", tuple[dict[int, _Row], Sequence[int]]] = WeakKeyDictionary()
os.register_at_fork(after_in_child=_windows.clear)


class StoredRows:
    """Gives each row's bytes, by its number over all the shards."""

    def __init__(self, shards: list[StoredShard], cache: RowCache | None) -> None:
        self._shards, self._cache = shards, cache
        self._firsts = np.cumsum([0, *(each.shard.rows for each in shards)])
        self._first_bytes = np.cumsum([0, *(each.shard.bytes for each in shards)]).tolist()
        if cache and (plain := [each.address for each in shards if each.checksums is None]):
            raise ValueError(
                f"a cache needs an index with checksums, which {plain[0]} lacks. index_shards(folder) writes"
                " one for a local copy."
            )

    def read_ahead(self, rows: Sequence[int]) -> None:
        """Begins to fetch these rows, as many at a time as fit in memory, and forgets all others."""
        before, _ = _windows.get(self, ({}, ()))
        window: dict[int, _Row] = {}
        size = taken = 0
        for number in rows:
            if size > _MOST_BYTES_AHEAD or taken == _MOST_ROWS_AHEAD:
                break
            taken += 1
            if number not in window and 0 <= number < self._firsts[-1]:  # Reading it will name a wrong one.
                row = window[number] = before.get(number) or self._locate(number)
                size += row.stop - row.start
        for request in _requests_in(before) - _requests_in(window):
            request.cancel()
        self._begin([row for number, row in window.items() if number not in before])
        _windows[self] = window, rows[taken:]

    def has_begun(self, rows: Sequence[int]) -> bool:
        return _windows.get(self, ({}, ()))[0].keys() >= set(rows)

    def read(self, number: int) -> tuple[int, bytes]:
        """The row's first byte in its shard, and its content."""
        window, waiting = _windows.get(self, ({}, ()))
        if number not in window and len(waiting) and waiting[0] == number:
            self.read_ahead(waiting)
            window, _ = _windows[self]
        if not (row := window.get(number)):
            self._begin([row := self._locate(number)])
        try:
            return row.start, row.cached or self._fetched(row)
        except Exception:
            self.read_ahead(())  # Whoever catches this and reads again should get a new request.
            raise

    def _locate(self, number: int) -> _Row:
        shard = int(self._firsts.searchsorted(number, side="right")) - 1
        stored, inside = self._shards[shard], number - self._firsts[shard]
        start, stop = stored.spans[inside].tolist()
        return _Row(shard, start, stop, None if stored.checksums is None else int(stored.checksums[inside]))

    def _begin(self, rows: list[_Row]) -> None:
        if self._cache:
            for row in rows:
                data = self._cache.read(self._first_bytes[row.shard] + row.start, row.stop - row.start)
                row.cached = data if zlib.crc32(data) == row.checksum else None
        for run in _runs([row for row in rows if not row.cached]):
            request = Request(self._shards[run[0].shard].address, (run[0].start, run[-1].stop), is_known=True)
            for row in run:
                row.request, row.offset = request, row.start - run[0].start

    def _fetched(self, row: _Row) -> bytes:
        assert row.request
        stored, answer = self._shards[row.shard], row.request.answer()
        stored.check_size(answer.size)
        data = answer.data[row.offset : row.offset + row.stop - row.start]
        if row.checksum is None and answer.version != stored.version:
            raise ValueError(f"{stored.address} has been replaced since it was opened")
        if row.checksum is not None and row.checksum != zlib.crc32(data):
            raise ValueError(
                f"{stored.address} has changed since it was indexed: bytes {row.start} to {row.stop}"
                " have another checksum"
            )
        if self._cache:
            self._cache.write(self._first_bytes[row.shard] + row.start, data)
        return data


def _requests_in(window: dict[int, _Row]) -> set[Request]:
    return {row.request for row in window.values() if row.request}


def _runs(rows: list[_Row]) -> Iterator[list[_Row]]:
    """Rows that follow each other in a shard share a request, as they do in evaluation."""
    run: list[_Row] = []
    for row in rows:
        follows = run and (row.shard, row.start) == (run[-1].shard, run[-1].stop)
        if run and not (follows and row.stop - run[0].start <= _MOST_BYTES_A_REQUEST):
            yield run
            run = []
        run.append(row)
    if run:
        yield run
