"""Cuts draws into steps, a window at a time, so that memory does not grow with the dataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, cycle, islice, pairwise, takewhile
from typing import Any

import numpy as np

from .drawing import Drawing, Draws
from .order import Indices, Purpose, key, permute

# Rows are grouped by length among about this many steps: more would pad less, and be less random.
_WINDOW_STEPS = 100
# Without grouping, a window is only there to give NumPy enough rows at a time.
_PLAIN_WINDOW_ROWS = 16_384


@dataclass(frozen=True, eq=False)
class Rules:
    """How one phase makes its steps."""

    drawing: Drawing
    batches: tuple[int, ...]
    """The rows of each step in turn. Empty with `max_tokens`."""
    sizes: tuple[Any, ...]
    max_tokens: int | None
    lengths: Indices | None
    sides: Indices | None
    group_by_length: bool
    drop_last: bool
    min_rows: int

    def __post_init__(self) -> None:
        draws = len(self.drawing)
        if (available := min([draws, *self.batches])) < self.min_rows:
            raise ValueError(f"a step needs at least {self.min_rows} rows, but would have {available}")
        if self.lengths is None and (self.max_tokens or self.group_by_length):
            raise ValueError("max_tokens and group_by_length need the rows' lengths")
        if self.max_tokens and self.used_lengths.max() > self.max_tokens:
            longest = int(self.used_lengths.argmax())
            row = longest if self.drawing.subset is None else self.drawing.subset[longest]
            raise ValueError(
                f"row {row} has {self.used_lengths[longest]} tokens, over max_tokens={self.max_tokens}"
            )
        if self.drop_last and not self.batches:
            raise ValueError("drop_last needs global_batch: steps by max_tokens vary in size anyway")
        if self.drop_last and self.batches[0] > draws:
            raise ValueError(f"drop_last leaves nothing: {draws} rows, steps of {self.batches[0]}")
        if self.group_by_length and len(self.batches) > 1:
            raise ValueError("a cycle fixes the order of the steps, so it needs group_by_length=False")

    @property
    def used_lengths(self) -> Indices:
        assert self.lengths is not None
        return self.lengths if self.drawing.subset is None else self.lengths[self.drawing.subset]

    @cached_property
    def window_rows(self) -> int:
        if self.max_tokens:
            lengths = self.used_lengths
            return _WINDOW_STEPS * int(self.max_tokens) * len(lengths) // int(lengths.sum())
        turn = sum(self.batches)
        return turn * (_WINDOW_STEPS if self.group_by_length else max(1, _PLAIN_WINDOW_ROWS // turn))


class Stretch:
    """The steps, under one set of rules, from some point of an epoch to its end.

    Its draws are those at the `carried` positions, which an earlier phase left over, and then all from
    `start` on.
    """

    def __init__(self, rules: Rules, epoch: int, start: int = 0, carried: Indices | None = None) -> None:
        self._rules, self._epoch, self._start = rules, epoch, start
        self._carried = np.arange(0) if carried is None else carried
        draws = len(self._carried) + len(rules.drawing) - start
        self.dropped = self._whole_steps(draws)[1] if rules.drop_last else 0
        self._draws = draws - self.dropped
        # The last window takes the remainder, so that a short tail always has a step to join.
        self._windows = max(1, self._draws // rules.window_rows)

    def _whole_steps(self, draws: int) -> tuple[int, int]:
        """How many steps by row count so many draws fill, and how many are left."""
        batches = self._rules.batches
        turns, rest = divmod(draws, sum(batches))
        ends = [0, *takewhile(lambda end: end <= rest, accumulate(batches))]
        return turns * len(batches) + len(ends) - 1, rest - ends[-1]

    @cached_property
    def _first_steps(self) -> Indices:
        """The index of each window's first step, and last the number of steps."""
        rules = self._rules
        if not rules.batches:
            return np.cumsum([0] + [len(self._window(index)[1]) for index in range(self._windows)])
        whole, tail = self._whole_steps(self._draws)
        starts = np.arange(self._windows) * self._whole_steps(rules.window_rows)[0]
        return np.append(starts, whole + (tail >= rules.min_rows))

    def __len__(self) -> int:
        return int(self._first_steps[-1])

    def steps(self, start: int = 0, stop: int | None = None) -> Iterator[Draws]:
        # From the beginning, the steps need not be counted first.
        first = self._window_of(start) if start else 0
        skipped = int(self._first_steps[first]) if start else 0
        steps = (step for index in range(first, self._windows) for step in self._steps_in(index))
        return islice(steps, start - skipped, None if stop is None else max(start, stop) - skipped)

    def rest_after(self, steps: int, rules: Rules) -> "Stretch":
        """The draws that the first `steps` leave, under other rules."""
        index = self._window_of(steps)
        unused = list(self._steps_in(index))[steps - self._first_steps[index] :]
        end = self._bounds(index)[1]
        carried = np.concatenate([*(step.positions for step in unused), self._carried[end:]])
        return Stretch(rules, self._epoch, self._start + max(0, end - len(self._carried)), np.sort(carried))

    def _window_of(self, step: int) -> int:
        return int(np.searchsorted(self._first_steps, step, side="right")) - 1

    def _bounds(self, index: int) -> tuple[int, int]:
        start = index * self._rules.window_rows
        return start, self._draws if index == self._windows - 1 else start + self._rules.window_rows

    def _steps_in(self, index: int) -> Iterator[Draws]:
        draws, spans = self._window(index)
        for (start, stop), size in zip(spans, cycle(self._rules.sizes)):
            yield Draws(self._epoch, draws.rows[start:stop], draws.positions[start:stop], size)

    def _window(self, index: int) -> tuple[Draws, list[tuple[int, int]]]:
        """A window's draws, and the span of each of its steps."""
        rules, (start, stop) = self._rules, self._bounds(index)
        positions = np.arange(start, stop) + (self._start - len(self._carried))
        carried = self._carried[start:stop]
        positions[: len(carried)] = carried
        draws = Draws(self._epoch, rules.drawing.rows_at(self._epoch, positions), positions)
        if rules.group_by_length:
            draws = self._by_length(draws)
        starts = self._step_starts(draws)
        if starts and len(draws) - starts[-1] < rules.min_rows:
            starts.pop()
        spans = list(pairwise([*starts, len(draws)]))
        if rules.group_by_length and rules.drawing.shuffle:
            stream = key(rules.drawing.seed, Purpose.STEP_ORDER, self._epoch, self._start + index)
            spans = [spans[i] for i in permute(np.arange(len(spans)), len(spans), stream)]
        return draws, spans

    def _by_length(self, draws: Draws) -> Draws:
        rules = self._rules
        assert rules.sides is not None
        # A short step stays out of the sort, or the longest rows would get it in every epoch.
        whole = len(draws) - (self._whole_steps(len(draws))[1] if rules.batches else 0)
        return draws[np.append(length_order(rules.sides[draws.rows[:whole]]), np.arange(whole, len(draws)))]

    def _step_starts(self, draws: Draws) -> list[int]:
        rules = self._rules
        if rules.batches:
            return list(
                takewhile(lambda start: start < len(draws), accumulate(cycle(rules.batches), initial=0))
            )
        assert rules.lengths is not None and rules.max_tokens
        tokens_before = np.append(0, np.cumsum(rules.lengths[draws.rows]))
        starts, start = [], 0
        while start < len(draws):
            starts.append(start)
            fitting = tokens_before.searchsorted(tokens_before[start] + rules.max_tokens, side="right") - 1
            start = max(int(fitting), start + rules.min_rows)
        if len(starts) > 1:
            # The last two steps share their tokens, or each window could end in a step of a row or two.
            middle = tokens_before.searchsorted((tokens_before[starts[-2]] + tokens_before[-1]) / 2)
            starts[-1] = min(starts[-1], max(int(middle), starts[-2] + rules.min_rows))
        return starts


def length_order(sides: Indices) -> Indices:
    """Sorts rows by their longest side, and rows that tie so that the other sides are alike too."""
    if sides.shape[1] == 1:
        return np.argsort(sides[:, 0], kind="stable")
    longest = sides.max(axis=1)
    # The direction alternates, so that where the length goes up by one, the sides barely change.
    return np.lexsort([(sides[:, 0] - sides[:, -1]) * (longest % 2 * 2 - 1), longest])
