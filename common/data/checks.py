"""Checks of the arguments that several interfaces take, and two small helpers."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .order import Indices


def check_whole(least: int, **values: Any) -> None:
    """Raises a ValueError that names the keyword, unless each value is None or an integer >= `least`."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, int | np.integer) and value >= least):
            raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")


def checked_sides(lengths: ArrayLike, rows: int) -> Indices:
    """The lengths as an array of shape (rows, sides).

    A "side" is one of the sequences in a row. A text to classify has one, and a translation pair has two.
    """
    try:
        values = np.asarray(lengths)
    except ValueError:
        raise ValueError("every row needs the same number of lengths") from None
    if values.ndim not in (1, 2) or len(values) != rows:
        raise ValueError(f"lengths has shape {values.shape}, but the dataset has {rows} rows")
    if values.dtype.kind not in "iuf" or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError("lengths must be finite numbers, and not negative")
    if values.dtype.kind == "f" and (values % 1).any():
        raise ValueError("lengths must be whole numbers, such as tokens or frames")
    # What nobody can change needs no copy, so lengths in a mapped file take no memory.
    return values.reshape(rows, -1).astype(np.int64, copy=values.flags.writeable)


def checked_lengths(lengths: ArrayLike, rows: int) -> Indices:
    """One length a row: the largest, where it has several, and at least 1, since no row is free."""
    return checked_sides(lengths, rows).max(axis=1, initial=1)


def checked_weights(weights: ArrayLike, count: int, of: str = "row") -> NDArray[np.float64]:
    """The `count` weights, scaled so that the largest is 1, which keeps their sum finite.

    `of` says what is weighted, for error messages.
    """
    values = np.asarray(weights, dtype=np.float64)
    if values.shape != (count,):
        raise ValueError(f"weights has shape {values.shape}, but there are {count} {of}s")
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ValueError(
            f"{of} {bad[0]} has weight {values[bad[0]]}; weights must be finite and not negative"
        )
    if not values.any():
        raise ValueError("every weight is zero, so no row can be drawn")
    return values / values.max()


def fingerprint(array: NDArray[Any] | None) -> str | None:
    """A short hash that stands for an array in a saved state."""
    return None if array is None else hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16]


def ceil_div(dividend: int, divisor: int) -> int:
    """Divides and rounds up, without the rounding errors of a float."""
    return -(-dividend // divisor)
