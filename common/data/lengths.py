"""The lengths of a dataset's rows, which token budgets and grouping by length need before loading."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .ahead import read_ahead
from .fetching import Indexable, read_row
from .seeding import generators_restored, seed_generators

Lengths = ArrayLike | Callable[[Any], Any]
"""A length, or several, for each row; or a function that gives them for one item of the dataset."""


def measure(dataset: Indexable, lengths: Lengths | None) -> ArrayLike | None:
    """The lengths as values. If they are given as a function, this reads the whole dataset once."""
    if not callable(lengths):
        return lengths
    # Under one seed, so that all ranks get the same lengths from a dataset that crops at random.
    with generators_restored():
        seed_generators(0)
        read_ahead(dataset, range(len(dataset)))
        items = (read_row(dataset, row) for row in range(len(dataset)))
        return measure_items(items, lengths)


def measure_items(items: Iterable[Any], lengths: Callable[[Any], Any]) -> list[Any]:
    """An item that is None has no length of its own, and takes the least, since it is never computed."""
    measured = [None if item is None else lengths(item) for item in items]
    least = np.ones_like(next((each for each in measured if each is not None), 1))
    return [least if each is None else each for each in measured]
