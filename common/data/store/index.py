"""Finds the shards that some addresses stand for, and where their rows lie.

It only asks for objects by name. So it needs no right to list a bucket, and a plain web server will do.
"""

import io
import json
import logging
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..order import Indices
from ..shard_index import CHECKSUMS, INDEX, SPANS, TAR_ENDINGS, Shard, parse_index, scan_file
from .address import Address
from .transport import Request, read_if_there

log = logging.getLogger(__name__)

_BLOCK = 2**24
_ADVICE = "index_shards(folder) writes an index for a local copy, to be uploaded beside the tars"


class StoredShard(NamedTuple):
    address: Address
    shard: Shard
    spans: Indices
    checksums: NDArray[np.uint32] | None
    """Each row's CRC-32, unless the index has none."""
    version: str | None = None
    """The object's ETag when it was opened."""

    def check_size(self, size: int) -> None:
        if size != self.shard.bytes:
            fault = "is cut short" if size < self.shard.bytes else "has changed"
            raise ValueError(
                f"{self.address} {fault}: it has {size} bytes, and the index says {self.shard.bytes}"
            )


def open_shards(sources: Iterable[Address]) -> list[StoredShard]:
    """Each source is a folder with an index, a tar, or a glob over the tars of an index."""
    indexes: dict[Address, dict[str, StoredShard]] = {}
    found: list[StoredShard] = []
    for source in sources:
        is_tar, is_glob = source.name.lower().endswith(TAR_ENDINGS), bool(set("*?[") & set(source.name))
        folder = source.parent if is_tar or is_glob else source
        if folder not in indexes:
            # A link that is signed for one tar is refused for the index beside it.
            indexes[folder] = _read_index(folder, (400, 401, 403, 404) if is_tar and not is_glob else (404,))
        listed = indexes[folder]
        if is_tar and source.name in listed:
            found.append(listed[source.name]._replace(address=source))
        elif is_tar and not is_glob:
            found.append(_read_through(source))
        elif not listed:
            raise ValueError(
                f"there is no {folder / INDEX}. Upload the index that index_shards(folder) writes for a local"
                " copy, or name the tars, as in train-{000..146}.tar."
            )
        elif some := [each for name, each in listed.items() if not is_glob or fnmatchcase(name, source.name)]:
            found += some
        else:
            raise ValueError(f"{folder / INDEX} lists no tar like {source.name}")
    return list(_as_they_are_now(found))


def _read_index(folder: Address, absent: tuple[int, ...]) -> dict[str, StoredShard]:
    if (listing := read_if_there(Request(folder / INDEX), absent)) is None:
        return {}
    stored = Request(folder / SPANS).answer().data
    shards, spans = parse_index(folder, lambda: listing, lambda: _as_array(stored), _ADVICE)
    ends = np.cumsum([shard.rows for shard in shards])[:-1]
    checksums: Any = [None] * len(shards)
    if json.loads(listing).get("checksums"):
        checksums = np.split(_read_checksums(folder / CHECKSUMS, len(spans)), ends)
    parts = zip(shards, np.split(spans, ends), checksums, strict=False)
    return {each.name: StoredShard(folder / each.name, each, spans, sums) for each, spans, sums in parts}


def _read_checksums(address: Address, rows: int) -> NDArray[np.uint32]:
    stored = Request(address).answer().data
    try:
        checksums = _as_array(stored)
    except ValueError:
        raise ValueError(f"{address} is damaged; {_ADVICE}") from None
    if checksums.shape != (rows,) or checksums.dtype != np.uint32:
        raise ValueError(f"{address} does not belong to {INDEX}; {_ADVICE}")
    return checksums


def _as_array(data: bytes) -> NDArray[Any]:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _as_they_are_now(shards: list[StoredShard]) -> Iterator[StoredShard]:
    """Asks each for one byte, so that a missing or short one is named before the first step."""
    requests = [Request(each.address, (0, 1)) for each in shards]
    try:
        for each, request in zip(shards, requests, strict=True):
            answer = request.answer()
            each.check_size(answer.size)
            yield each._replace(version=each.version or answer.version)
    finally:
        for request in requests:
            request.cancel()


def _read_through(address: Address) -> StoredShard:
    log.warning("%s is in no index, so it is read through; %s", address, _ADVICE)
    with io.BufferedReader(raw := _ByRange(address), _BLOCK) as file:
        shard, spans = scan_file(address, file)
    return StoredShard(address, shard, spans, None, raw.version)


class _ByRange(io.RawIOBase):
    """An object as a file."""

    def __init__(self, address: Address) -> None:
        self._address, self._position = address, 0
        _, self._size, self.version = Request(address, (0, 1)).answer()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        data = Request(self._address, (self._position, self._position + len(buffer))).answer().data
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
