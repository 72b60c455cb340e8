"""Weights for the usual purposes. Any sequence of numbers, one for each row, serves as well."""

from collections.abc import Sequence, Sized

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .checks import checked_weights


def class_balanced_weights(labels: ArrayLike) -> NDArray[np.float64]:
    """Sampling weights under which every class is drawn equally often.

    Args:
        labels: One class for each row, or a multi-label matrix of 0 and 1, rows by classes. In a matrix, a
            row gets the weight of its rarest class, and the rows with none form a class of their own.
    """
    values = np.asarray(labels)
    if values.size == len(values):
        values = values.reshape(-1)
        _, classes, counts = np.unique(values, return_inverse=True, return_counts=True)
        return np.asarray(1 / counts[classes])
    if values.ndim != 2 or not np.isin(values, (0, 1)).all():
        raise ValueError("labels must be one class for each row, or a matrix of 0 and 1")
    member = np.column_stack([values > 0, ~values.any(axis=1)])
    return np.asarray((member / member.sum(axis=0).clip(min=1)).max(axis=1))


def mixing_weights(
    datasets: Sequence[Sized], weights: ArrayLike | None = None, *, temperature: float | None = None
) -> NDArray[np.float64]:
    """Sampling weights for the rows of `ConcatDataset(datasets)`, which mix the datasets in set proportions.

    Args:
        datasets: The datasets, in the order in which they are concatenated.
        weights: Each dataset's proportion of the draws. They need not sum to 1.
        temperature: Instead of `weights`, makes the proportions follow size ** (1 / temperature). 1 keeps
            those of the sizes, and higher values even them out.
    """
    if (weights is None) == (temperature is None):
        raise ValueError("give either weights or temperature")
    sizes = np.array([len(dataset) for dataset in datasets])
    if not len(sizes) or not sizes.all():
        raise ValueError(f"mixing needs datasets with rows, but their sizes are {sizes.tolist()}")
    if weights is None:
        if not temperature or not temperature > 0:
            raise ValueError(f"temperature must be above 0, not {temperature}")
        weights = (sizes / sizes.max()) ** (1 / temperature)
    return np.repeat(checked_weights(weights, len(sizes), "dataset") / sizes, sizes)
