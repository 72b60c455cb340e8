"""Decides which rows make up each optimizer step.

Rank and world size are not inputs, so they can't change the answer. Every rank computes the same plan without
communication and then takes its part of each step. That is why a run is the same on any number of GPUs, and
why a checkpoint needs only the epoch and the number of steps taken in it.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .drawing import Drawing, Draws, Identity, check_whole, checked_sides, fingerprint, longest_sides
from .order import Indices
from .stretch import Rules, Stretch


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
    def redraws(self) -> dict[str, Any]:
        """Those of its settings that change which rows are drawn, and not only how they are grouped."""
        settings = {"subset": self.subset, "repeats": self.repeats, "epoch_size": self.epoch_size}
        return {name: value for name, value in settings.items() if value is not None}


def _as_json(value: Any) -> str:
    """The value as JSON, for hashing. A repr may hold an address, which differs between processes."""

    def plain(other: Any) -> Any:
        return other.tolist() if isinstance(other, np.generic | np.ndarray) else vars(other)

    try:
        return json.dumps(value, default=plain, sort_keys=True)
    except TypeError:
        raise ValueError(
            "a phase's size must be plain: numbers, strings, tuples, dicts or a dataclass"
        ) from None


class Plan:
    """The global batches of every epoch, as indices into a dataset. It loads no data.

    Args:
        rows: The length of the dataset.
        **drawing: `seed`, `shuffle`, `weights`, `replacement`, `subset`, `repeats` and `epoch_size`.

    These and the other arguments mean what they do in `make_loader`, but `lengths` must be values.
    """

    def __init__(
        self,
        rows: int,
        *,
        global_batch: int | None = None,
        max_tokens: int | None = None,
        lengths: ArrayLike | None = None,
        group_by_length: bool = False,
        drop_last: bool = False,
        min_rows: int = 1,
        phases: Sequence[Phase] = (),
        **drawing: Any,
    ) -> None:
        self.rows, self.global_batch, self.max_tokens = rows, global_batch, max_tokens
        self.group_by_length, self.drop_last, self.min_rows = group_by_length, drop_last, min_rows
        self.drawing = Drawing(rows, **drawing)
        check_whole(1, global_batch=global_batch, max_tokens=max_tokens, min_rows=min_rows)
        if len({phase.step is None for phase in phases}) > 1:
            raise ValueError("phases must all begin at an epoch, or all at a step")
        starts = [phase.start for phase in phases]
        if any(earlier >= later for earlier, later in pairwise(starts)):
            raise ValueError(f"each phase must begin later than the one before, but they begin at {starts}")
        # `sides` has all of each row's lengths, and `lengths` its largest, which counts towards max_tokens.
        self.sides = None if lengths is None else checked_sides(lengths, rows)
        self.lengths = None if self.sides is None else longest_sides(self.sides)
        self._has_phases = bool(phases)
        self._by_step = any(phase.step is not None for phase in phases)
        # Until the first phase begins, an empty one stands for the plan's own arguments.
        self._phases = list(phases) if phases and phases[0].start == 0 else [Phase(epoch=0), *phases]
        self._rules = [self._rules_of(phase, drawing) for phase in self._phases]
        # Counting an epoch's steps by tokens reads all its lengths, so the current epoch is kept.
        self._latest: Epoch | None = None
        self._steps_before = [0]

    def _rules_of(self, phase: Phase, drawing: dict[str, Any]) -> Rules:
        """A phase's settings, with the plan's own for whatever it leaves out."""
        sized = phase if phase.global_batch or phase.max_tokens or phase.cycle else self
        if not phase.cycle and (sized.global_batch is None) == (sized.max_tokens is None):
            raise ValueError("give a step's size as either global_batch or max_tokens")
        if phase.redraws and self.drawing.mixture:
            raise ValueError(
                "a Mixture goes on from epoch to epoch, so its phases take no subset, repeats or epoch_size"
            )
        batches = [batch for batch, _ in phase.cycle] or [sized.global_batch or 0]
        return Rules(
            Drawing(self.rows, **drawing | phase.redraws) if phase.redraws else self.drawing,
            batches=() if sized.max_tokens else tuple(map(int, batches)),
            sizes=tuple(size for _, size in phase.cycle) or (phase.size,),
            max_tokens=sized.max_tokens,
            lengths=self.lengths,
            sides=self.sides,
            group_by_length=self.group_by_length,
            drop_last=self.drop_last,
            min_rows=self.min_rows,
        )

    @cached_property
    def identity(self) -> Identity:
        """All that decides the steps, as plain values. A resume is refused if any of them has changed."""
        names = ("global_batch", "max_tokens", "min_rows", "group_by_length", "drop_last")
        numbers = {name: None if (value := getattr(self, name)) is None else int(value) for name in names}
        phases = [
            [phase.epoch, phase.step, rules.batches, rules.sizes, rules.max_tokens, rules.drawing.identity]
            for phase, rules in zip(self._phases, self._rules, strict=True)
        ]
        digest = fingerprint(np.frombuffer(_as_json(phases).encode(), np.uint8)) if self._has_phases else None
        return self.drawing.identity | numbers | {"lengths": fingerprint(self.sides), "phases": digest}

    def epoch(self, number: int) -> "Epoch":
        """The steps of epoch `number`, counted from 0."""
        if self._latest is None or self._latest.number != number:
            self._latest = self._new_epoch(number)
        return self._latest

    def steps(self, epoch: int = 0, consumed: int = 0) -> Iterator[Draws]:
        """Yields steps without end, starting in `epoch` after the `consumed` steps that it has had."""
        yield from self.epoch(epoch).steps(consumed)
        for number in count(epoch + 1):
            yield from self.epoch(number).steps()

    def sides_of(self, step: Draws) -> Indices | None:
        """The lengths of a step's rows, of shape (rows, sides), or None if the plan has no lengths."""
        return None if self.sides is None else self.sides[step.rows]

    def _new_epoch(self, epoch: int) -> "Epoch":
        """Splits an epoch where phases begin. Each part comes with its steps, or None for all that remain."""
        starts = [phase.start for phase in self._phases]
        # Phases begin either all at steps or all at epochs, and `now` counts in their unit.
        now = self._first_step(epoch) if self._by_step else epoch
        current = int(np.searchsorted(starts, now, side="right")) - 1
        stretch = Stretch(self._rules[current], epoch)
        stretches: list[tuple[Stretch, int | None]] = []
        if self._by_step:
            for start, rules in zip(starts[current + 1 :], self._rules[current + 1 :], strict=True):
                if start - now >= len(stretch):
                    break
                stretches.append((stretch, start - now))
                # The next phase takes over the rows that are left, so the epoch still holds each once.
                stretch = stretch.rest_after(start - now, rules)
                now = start
        return Epoch(epoch, [*stretches, (stretch, None)])

    def _first_step(self, epoch: int) -> int:
        """The run's steps before an epoch. Once the last phase has begun, counting on is of no use."""
        known = self._steps_before
        while len(known) <= epoch and known[-1] < self._phases[-1].start:
            known.append(known[-1] + len(self._new_epoch(len(known) - 1)))
        return known[min(epoch, len(known) - 1)]


class Epoch:
    """One epoch of a plan, as `Plan.epoch` returns it. Its `len` is its number of steps."""

    def __init__(self, number: int, stretches: list[tuple[Stretch, int | None]]) -> None:
        self.number, self._stretches = number, stretches
        self.dropped = stretches[-1][0].dropped
        """The number of draws that `drop_last` leaves out."""

    def __len__(self) -> int:
        return sum(steps or len(stretch) for stretch, steps in self._stretches)

    def steps(self, consumed: int = 0) -> Iterator[Draws]:
        """Yields the steps after the first `consumed`. It jumps there, so a resume replays nothing."""
        for stretch, steps in self._stretches:
            yield from stretch.steps(consumed, steps)
            consumed = max(0, consumed - (steps or 0))
