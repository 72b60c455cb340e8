"""Which rows make up each step. Rank and world size are not inputs, so they can't change the answer."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, pairwise

import numpy as np
from numpy.typing import ArrayLike

from .order import Indices, Purpose, key, permute
from .weights import cumulative_shares, draw_weighted

# Rows are grouped by length among about this many steps: more would pad less, and be less random.
_WINDOW_STEPS = 100
# Without grouping, a window is only there to give NumPy enough rows at a time.
_PLAIN_WINDOW_ROWS = 16_384


@dataclass(frozen=True, eq=False)
class Draws:
    """Rows drawn in one epoch: a step, or a part of one."""

    epoch: int
    rows: Indices
    positions: Indices
    """Where in the epoch each row was drawn. It seeds the row, so two draws of one row differ."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Indices | slice) -> "Draws":
        return Draws(self.epoch, self.rows[which], self.positions[which])


class Plan:
    """The steps of every epoch, each of `global_batch` rows or of at most `max_tokens` real tokens.

    `lengths` holds one length a row, or several (source and target, say), of which the largest counts.
    With `weights`, an epoch is as many draws, with replacement, as there are rows. No step has fewer
    than `min_rows`: a shorter tail joins the step before it.
    """

    def __init__(
        self,
        rows: int,
        *,
        global_batch: int | None = None,
        max_tokens: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        lengths: ArrayLike | None = None,
        group_by_length: bool = False,
        weights: ArrayLike | None = None,
        drop_last: bool = False,
        min_rows: int = 1,
    ) -> None:
        self.rows, self.global_batch, self.max_tokens = rows, global_batch, max_tokens
        self.seed, self.shuffle, self.group_by_length = seed, shuffle, group_by_length
        self.drop_last, self.min_rows = drop_last, min_rows
        if rows < 1:
            raise ValueError("the dataset is empty")
        self.lengths = None if lengths is None else checked_lengths(lengths, rows)
        self._shares = None if weights is None else cumulative_shares(weights, rows)
        self._latest: Epoch | None = None
        self._check()

    def _check(self) -> None:
        if (self.global_batch is None) == (self.max_tokens is None):
            raise ValueError("give a step's size as either global_batch or max_tokens")
        for name in ("global_batch", "max_tokens", "min_rows"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and value >= 1):
                raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
        if (available := min(self.rows, self.global_batch or self.rows)) < self.min_rows:
            raise ValueError(f"a step needs at least {self.min_rows} rows, but would have {available}")
        if self.lengths is None and (self.max_tokens or self.group_by_length):
            raise ValueError("max_tokens and group_by_length need the rows' lengths")
        if self.lengths is not None and self.max_tokens and self.lengths.max() > self.max_tokens:
            row = self.lengths.argmax()
            raise ValueError(f"row {row} has {self.lengths[row]} tokens, over max_tokens={self.max_tokens}")
        if self.drop_last and not self.global_batch:
            raise ValueError("drop_last needs global_batch: steps by max_tokens vary in size anyway")
        if self.drop_last and self.global_batch and self.global_batch > self.rows:
            raise ValueError(f"drop_last leaves nothing: {self.rows} rows, steps of {self.global_batch}")

    @cached_property
    def identity(self) -> dict[str, int | str | None]:
        """All that decides the steps, as plain values: a position holds only in a plan that equals it."""
        sizes = ("rows", "global_batch", "max_tokens", "min_rows")
        plain = {
            name: getattr(self, name) for name in (*sizes, "seed", "shuffle", "group_by_length", "drop_last")
        }
        arrays = {"lengths": self.lengths, "weights": self._shares}
        return {name: None if value is None else int(value) for name, value in plain.items()} | {
            name: None if array is None else hashlib.sha256(array.data).hexdigest()[:16]
            for name, array in arrays.items()
        }

    def epoch(self, number: int) -> "Epoch":
        if self._latest is None or self._latest.number != number:
            self._latest = Epoch(self, number)
        return self._latest

    def steps(self, epoch: int = 0, consumed: int = 0) -> Iterator[Draws]:
        """Every step from a position on, epoch after epoch without end."""
        yield from self.epoch(epoch).steps(consumed)
        for number in count(epoch + 1):
            yield from self.epoch(number).steps()

    def draw(self, epoch: int, positions: Indices) -> Draws:
        if self._shares is not None:
            rows = draw_weighted(positions, self._shares, key(self.seed, Purpose.WEIGHTED_DRAW, epoch))
        elif self.shuffle:
            rows = permute(positions, self.rows, key(self.seed, Purpose.ORDER, epoch))
        else:
            rows = positions
        return Draws(epoch, rows, positions)


class Epoch:
    """One epoch's steps, worked out a window of draws at a time, so that memory does not grow with it."""

    def __init__(self, plan: Plan, number: int) -> None:
        self.plan, self.number = plan, number
        batch = plan.global_batch
        self._draws = plan.rows - (plan.rows % batch if batch and plan.drop_last else 0)
        if batch:
            steps = _WINDOW_STEPS if plan.group_by_length else max(1, _PLAIN_WINDOW_ROWS // batch)
            self._window_rows = steps * batch
        else:
            assert plan.lengths is not None and plan.max_tokens
            self._window_rows = _WINDOW_STEPS * plan.max_tokens * plan.rows // int(plan.lengths.sum())
        # The last window takes the remainder, so that a short tail always has a step to join.
        self._windows = max(1, self._draws // self._window_rows)

    @cached_property
    def _first_steps(self) -> Indices:
        """The index of each window's first step, and last the epoch's length."""
        if batch := self.plan.global_batch:
            whole, tail = divmod(self._draws, batch)
            starts = np.arange(self._windows) * (self._window_rows // batch)
            return np.append(starts, whole + (tail >= self.plan.min_rows))
        return np.cumsum([0] + [len(self._window(index)[1]) for index in range(self._windows)])

    def __len__(self) -> int:
        return int(self._first_steps[-1])

    def steps(self, consumed: int = 0) -> Iterator[Draws]:
        """The steps after the first `consumed`, which are not worked out."""
        first = int(np.searchsorted(self._first_steps, consumed, side="right")) - 1
        for index in range(first, self._windows):
            draws, spans = self._window(index)
            for start, stop in spans[max(0, consumed - self._first_steps[index]) :]:
                yield draws[start:stop]

    def _window(self, index: int) -> tuple[Draws, list[tuple[int, int]]]:
        """A window's draws, and the span of each of its steps."""
        plan, start = self.plan, index * self._window_rows
        stop = self._draws if index == self._windows - 1 else start + self._window_rows
        draws = plan.draw(self.number, np.arange(start, stop))
        if plan.group_by_length:
            assert plan.lengths is not None
            # A short step stays out of the sort, or the longest rows would get it in every epoch.
            whole = len(draws) - len(draws) % (plan.global_batch or 1)
            by_length = np.argsort(plan.lengths[draws.rows[:whole]], kind="stable")
            draws = draws[np.append(by_length, np.arange(whole, len(draws)))]
        starts = self._step_starts(draws)
        if len(draws) - starts[-1] < plan.min_rows:
            starts.pop()
        spans = list(pairwise([*starts, len(draws)]))
        if plan.group_by_length and plan.shuffle:
            stream = key(plan.seed, Purpose.STEP_ORDER, self.number, index)
            spans = [spans[i] for i in permute(np.arange(len(spans)), len(spans), stream)]
        return draws, spans

    def _step_starts(self, draws: Draws) -> list[int]:
        plan = self.plan
        if plan.global_batch:
            return list(range(0, len(draws), plan.global_batch))
        assert plan.lengths is not None and plan.max_tokens
        tokens_before = np.append(0, np.cumsum(plan.lengths[draws.rows]))
        starts, start = [], 0
        while start < len(draws):
            starts.append(start)
            fitting = np.searchsorted(tokens_before, tokens_before[start] + plan.max_tokens, side="right") - 1
            start = max(int(fitting), start + plan.min_rows)
        return starts


def checked_lengths(lengths: ArrayLike, rows: int) -> Indices:
    """One length a row: the largest, where it has several, and at least 1, since no row is free."""
    values = np.asarray(lengths)
    if values.ndim not in (1, 2) or len(values) != rows:
        raise ValueError(f"lengths has shape {values.shape}, but the dataset has {rows} rows")
    if values.dtype.kind not in "iuf" or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError("lengths must be finite numbers, and not negative")
    if values.dtype.kind == "f" and (values % 1).any():
        raise ValueError("lengths must be whole numbers, such as tokens or frames")
    return np.maximum(values.reshape(rows, -1).max(axis=1), 1).astype(np.int64)
