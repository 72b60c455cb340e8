"""What a recipe hands to the loop, and two helpers in making it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor

from common.data import Phase, Purpose, key, seed_generators
from common.data.shares import Collate, Indexable
from common.runtime.errors import InputError, suggest
from common.training.evaluation import Scores
from common.training.exhibits import Exhibit


@dataclass(frozen=True)
class Objective:
    """A loss made of named terms. Each is a sum, which the step divides by its count over all ranks."""

    sums: Callable[[Any, Any], Mapping[str, Tensor]]
    """From the model and a batch, each term's sum. Never a mean: a mean of means depends on the cut."""
    counts: Mapping[str, Callable[[Any], float]]
    """For each term, how many rows, tokens or frames a collated batch holds."""
    steady_shapes: bool = False
    """Most batches have one shape, so that --compile should make kernels for it and not for any."""


@dataclass(frozen=True)
class Validation:
    name: str
    """Which of the task's evaluations chooses best/ and stops the run early."""
    metric: str
    lower_is_better: bool = False
    others: Sequence[str] = ()
    """Further evaluations to score at the same time. The metric's mean over all then decides."""


@dataclass(frozen=True, kw_only=True)
class Task:
    recipe: str
    """The recipe's package, such as recipes.bert."""
    inputs: Mapping[str, str]
    """A digest of each thing that the run reads, under a name that does not depend on its path."""
    dataset: Indexable
    collate: Collate | None = None
    lengths: ArrayLike | None = None
    length_unit: str = "tokens"
    """What the lengths count, for the log: tokens or frames."""
    weights: ArrayLike | None = None
    phases: Sequence[Phase] = ()
    repeats: int = 1
    """How often in succession a row is drawn, for repeated augmentation."""
    min_rows: int = 1
    """The least that a micro-batch may hold: 2 with BatchNorm."""
    objective: Objective
    evaluations: Mapping[str, Callable[[], Scores]] = field(default_factory=dict)
    """All are scored on the final model, the first as `eval`. Every rank calls them."""
    validation: Validation | None = None
    export: Callable[[Path], None]
    """Writes the model, with all that prediction needs, into a folder. Only rank 0 calls it."""
    show: Callable[[Scores | None], Iterable[Exhibit]] | None = None
    """For the report and wandb, given the first evaluation's scores. Only rank 0 calls it."""
    describe: Callable[[int], Iterable[object]] | None = None
    """What `samestep rows` prints of a training row, such as its label and text."""


def choose_metric(given: str | None, usual: str, choices: Collection[str]) -> str:
    """For --metric. Call it early, so that a typing error does not wait for the first validation."""
    if given and given not in choices:
        raise InputError(f"--metric: there is no {given!r}. {suggest(given, choices)}")
    return given or usual


def seed_weights(seed: int) -> None:
    """Call it just before building the model."""
    seed_generators(key(seed, Purpose.INITIAL_WEIGHTS))
