"""The lengths of a dataset's rows, which token budgets and grouping by length need before loading."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from .seeding import generators_restored, seed_generators
from .shares import Indexable

Lengths = ArrayLike | Callable[[Any], Any]
"""A length, or several, for each row; or a function that gives them for one item of the dataset."""


def measure(dataset: Indexable, lengths: Lengths | None) -> ArrayLike | None:
    """The lengths as values. If they are given as a function, this reads the whole dataset once."""
    if not callable(lengths):
        return lengths
    # Under one seed, so that all ranks get the same lengths from a dataset that crops at random.
    with generators_restored():
        seed_generators(0)
        return [lengths(dataset[row]) for row in range(len(dataset))]
