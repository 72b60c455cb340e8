"""Weighted draws: one sequence for the whole run, so that the weights hold at any world size."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .order import Indices, keys


def cumulative_shares(weights: ArrayLike, rows: int) -> NDArray[np.float64]:
    """The weights, checked, as a running sum that ends at 1."""
    values = np.asarray(weights, dtype=np.float64)
    if values.shape != (rows,):
        raise ValueError(f"weights has shape {values.shape}, but the dataset has {rows} rows")
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ValueError(f"row {bad[0]} has weight {values[bad[0]]}; weights must be finite and not negative")
    if not values.any():
        raise ValueError("every weight is zero, so no row can be drawn")
    running = np.cumsum(values / values.max())
    running /= running[-1]
    return running


def draw_weighted(positions: Indices, shares: NDArray[np.float64], stream: int) -> Indices:
    """The row drawn, with replacement, at each position."""
    uniform = (keys(stream, positions) >> 11) * 2.0**-53
    return np.searchsorted(shares, uniform, side="right")


def class_balanced_weights(labels: ArrayLike) -> NDArray[np.float64]:
    """Weights under which every class is drawn equally often.

    `labels` is one class per row, or a rows x classes matrix of 0 and 1. In a matrix, a row gets the
    weight of its rarest class, and the rows with none form a class of their own.
    """
    values = np.asarray(labels)
    if values.ndim == 1:
        _, classes, counts = np.unique(values, return_inverse=True, return_counts=True)
        return np.asarray(1 / counts[classes])
    member = np.column_stack([values > 0, ~values.any(axis=1)])
    return np.asarray((member / member.sum(axis=0).clip(min=1)).max(axis=1))
