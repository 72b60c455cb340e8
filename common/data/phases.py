"""Settings that change in the course of a run, as in progressive resizing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .checks import check_whole


@dataclass(frozen=True, kw_only=True, eq=False)
class Phase:
    """Settings that hold from some epoch or step of a run until the next phase begins.

    What a phase leaves out comes from the plan's own arguments, and not from the phase before.

    Args:
        epoch: The epoch at which the phase begins, counted from 0.
        step: Instead of `epoch`, the number of the run's steps after which it begins, even within an epoch.
        global_batch: The rows in a step, over all ranks.
        max_tokens: Instead of `global_batch`, the most tokens in a step.
        size: Any plain value, such as an image resolution. Rows are then read as `dataset[row, size]`.
        cycle: Pairs of (global_batch, size) that the steps go through in turn, starting anew in each epoch,
            as in SlowFast's multigrid training.
        subset: The indices of the rows to use, or a fraction of the rows. Needs `epoch`.
        repeats: How many times each row is drawn in succession. Needs `epoch`.
        epoch_size: The draws in an epoch. Needs `epoch`.
    """

    epoch: int | None = None
    step: int | None = None
    global_batch: int | None = None
    max_tokens: int | None = None
    size: Any = None
    cycle: Sequence[tuple[int, Any]] = ()
    subset: ArrayLike | None = None
    repeats: int | None = None
    epoch_size: int | None = None

    def __post_init__(self) -> None:
        if (self.epoch is None) == (self.step is None):
            raise ValueError("a phase begins at either an epoch or a step")
        check_whole(0, epoch=self.epoch, step=self.step)
        check_whole(1, global_batch=self.global_batch, max_tokens=self.max_tokens)
        for batch, _ in self.cycle:
            check_whole(1, global_batch=batch)
        if sum(map(bool, (self.global_batch, self.max_tokens, self.cycle))) > 1:
            raise ValueError("a phase takes only one of global_batch, max_tokens and cycle")
        if self.cycle and self.size is not None:
            raise ValueError("a cycle holds its own sizes, so its phase takes no size")
        if self.step is not None and self.redraws:
            raise ValueError(
                "subset, repeats and epoch_size decide a whole epoch, so their phase needs epoch="
            )

    @property
    def start(self) -> int:
        """The epoch or the step at which the phase begins."""
        return int(self.epoch or self.step or 0)

    @property
    def redraws(self) -> bool:
        """Whether the phase changes which rows are drawn, and not only how they are grouped."""
        return any(value is not None for value in (self.subset, self.repeats, self.epoch_size))


def check_sequence(phases: Sequence[Phase]) -> None:
    """Refuses phases that are out of order, or that mix epochs and steps."""
    if len({phase.step is None for phase in phases}) > 1:
        raise ValueError("phases must all begin at an epoch, or all at a step")
    starts = [phase.start for phase in phases]
    if any(earlier >= later for earlier, later in pairwise(starts)):
        raise ValueError(f"each phase must begin later than the one before, but they begin at {starts}")


def as_text(value: Any) -> str:
    """The value as JSON, for hashing. A repr may hold an address, which differs between processes."""

    def plain(other: Any) -> Any:
        return other.tolist() if isinstance(other, np.generic | np.ndarray) else vars(other)

    try:
        return json.dumps(value, default=plain, sort_keys=True)
    except TypeError:
        raise ValueError(
            "a phase's size must be plain: numbers, strings, tuples, dicts or a dataclass"
        ) from None
