"""Keeps the first so many bytes of the shards on the local disk, as their rows are fetched.

An epoch draws each row once, so a row that was just read is the least likely to come soon, and a fixed part
is the best to keep. It also needs no count and no lock among the processes that share the file: a row has its
own place in it, and counts as there when its checksum holds.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)


class RowCache:
    """A sparse file that never grows beyond `most_bytes`."""

    def __init__(self, path: Path, most_bytes: int) -> None:
        self._path, self._most_bytes, self._takes_more = path.absolute(), most_bytes, True
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                if file.tell() > most_bytes:  # An earlier run allowed more.
                    file.truncate(most_bytes)
        except OSError as error:
            raise ValueError(f"can't keep a cache in {path.parent}: {error.strerror}") from None

    def read(self, start: int, size: int) -> bytes:
        """Whatever lies there. Where nothing has been written, that is zeros, or too few bytes."""
        if start + size <= self._most_bytes:
            with suppress(OSError), self._path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, start)
        return b""

    def write(self, start: int, data: bytes) -> None:
        if not self._takes_more or start + len(data) > self._most_bytes:
            return
        try:
            with self._path.open("r+b", buffering=0) as file:
                os.pwrite(file.fileno(), data, start)
        except OSError as error:
            self._takes_more = False
            log.warning("%s takes no more rows (%s), so they come from the store", self._path, error.strerror)
