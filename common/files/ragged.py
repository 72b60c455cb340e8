"""Arrays of varying length in one memory-mapped file, which all processes of a machine share."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

_PIECE_ROWS = 2**18


def write_ragged(stem: Path, rows: Iterable[ArrayLike], dtype: DTypeLike) -> None:
    """Writes row by row. The rows may differ in their first dimension only."""
    values, end = np.empty(0, dtype), 0
    with Path(f"{stem}.values").open("wb") as file, Path(f"{stem}.offsets").open("wb") as offsets:
        offsets.write(bytes(8))  # The first row starts at 0.
        for row in rows:
            values = np.asarray(row, dtype)
            file.write(values.tobytes())
            end += len(values)
            offsets.write(end.to_bytes(8, "little"))
    # An empty array records the dtype and the other dimensions.
    np.save(f"{stem}.layout.npy", values[:0])


class Ragged:
    """The rows that `write_ragged` wrote under `stem`, each as a read-only view of the file."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem
        # asarray drops the memmap subclass, whose slices cost several times as much.
        self._offsets = np.asarray(np.memmap(f"{stem}.offsets", "<i8", "r"))
        self._values: NDArray[Any] = np.load(f"{stem}.layout.npy")
        if total := int(self._offsets[-1]):
            shape = (total, *self._values.shape[1:])
            self._values = np.asarray(np.memmap(f"{stem}.values", self._values.dtype, "r", shape=shape))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> NDArray[Any]:
        return self._values[self._offsets[row] : self._offsets[row + 1]]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Each row's first dimension."""
        return np.diff(self._offsets)

    @property
    def values(self) -> NDArray[Any]:
        """All rows end to end."""
        return self._values

    def lengths_in_pieces(self) -> Iterator[NDArray[np.int64]]:
        """`lengths` in consecutive chunks, for a set too large to hold them all in memory."""
        for first in range(0, len(self), _PIECE_ROWS):
            yield np.diff(self._offsets[first : first + _PIECE_ROWS + 1])

    def __reduce__(self) -> tuple[type["Ragged"], tuple[Path]]:
        # A spawned worker maps the file anew, instead of being sent a copy.
        return Ragged, (self._stem,)
