"""Cuts a step into micro-batches, of like length inside and like cost between."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from .drawing import Draws
from .order import Indices
from .stretch import length_order


@dataclass(frozen=True, eq=False)
class Cutter:
    """Cuts steps into `micro_batches` parts, or fewer where a step has too few rows for that.

    With `micro_batches` given, the cut depends on nothing else, so it is the same on any hardware.
    Otherwise the count is the smallest multiple of `world_size` that keeps each part within
    `device_batch` rows and `device_tokens` padded tokens. Where a row has several `lengths`, the longest
    counts towards that limit, and their sum towards the cost.
    """

    lengths: Indices | None = None
    micro_batches: int | None = None
    world_size: int = 1
    device_batch: int | None = None
    device_tokens: int | None = None
    min_rows: int = 1
    interleaved: bool = False
    """Deals out rows without lengths in turn, so that a row's repeats go to different parts."""

    def cut(self, step: Draws) -> list[Draws]:
        sides = (
            None if self.lengths is None else np.maximum(self.lengths[step.rows].reshape(len(step), -1), 1)
        )
        count = min(
            self.micro_batches or self._count_that_fits(step, sides), max(1, len(step) // self.min_rows)
        )
        if count == 1:
            return [step]
        if sides is None and self.interleaved:
            return [step[first::count] for first in range(count)]
        if sides is None:
            return [step[part] for part in np.array_split(np.arange(len(step)), count)]
        order = length_order(sides)[::-1]
        step = step[order]
        return [step[start:stop] for start, stop in pairwise(self._balanced_bounds(sides[order], count))]

    def _count_that_fits(self, step: Draws, sides: Indices | None) -> int:
        needed = -(-len(step) // (self.device_batch or len(step)))
        if self.device_tokens and sides is not None:
            places = np.arange(len(step))
            batches = fill_batches(
                Draws(0, places, places), sides.max(axis=1), self.device_batch, self.device_tokens
            )
            needed = sum(1 for _ in batches)
        return -(-needed // self.world_size) * self.world_size

    def _balanced_bounds(self, sides: Indices, count: int) -> list[int]:
        """Bounds of `count` runs of the rows, longest first, such that the costliest padded run is least."""
        total, affordable = len(sides), _affordable_rows(sides)
        most = np.full(total, total if self.micro_batches else self.device_batch or total)
        if self.device_tokens and not self.micro_batches:
            most = np.minimum(most, self.device_tokens // sides.max(axis=1))

        def bounds_within(cost: int) -> list[int]:
            bounds = [0]
            for later_parts in reversed(range(count)):
                start = bounds[-1]
                rows = max(self.min_rows, min(limits[start], affordable(start, cost)))
                bounds.append(min(start + rows, total - later_parts * self.min_rows))
            return bounds

        limits: list[int] = most.tolist()
        low, high = int(sides.sum()) // count, int(sides.max(axis=0).sum()) * total
        if bounds_within(high)[-1] < total:  # min_rows leaves too few parts for the limits, and wins.
            limits = [total] * total
        if bounds_within(even := high // total * -(-total // count))[-1] == total:
            high = even
        while low < high:
            middle = (low + high) // 2
            if bounds_within(middle)[-1] == total:
                high = middle
            else:
                low = middle + 1
        return bounds_within(high)


def _affordable_rows(sides: Indices) -> Callable[[int, int], int]:
    """A function of (start, cost): how many rows from there on stay within that cost, once padded."""
    if sides.shape[1] == 1:
        lengths: list[int] = sides[:, 0].tolist()
        return lambda start, cost: cost // lengths[start]
    # Sorted rows come in runs of equal lengths, which are far fewer to walk through.
    firsts: list[int] = np.flatnonzero(np.append(True, np.diff(sides, axis=0).any(axis=1))).tolist()
    runs, ends = sides[firsts].tolist(), [*firsts[1:], len(sides)]

    def affordable(start: int, cost: int) -> int:
        run = bisect_right(firsts, start) - 1
        widest, rows = runs[run], 0
        while run < len(runs):
            widest = list(map(max, widest, runs[run]))
            if (fitting := cost // sum(widest)) < ends[run] - start:
                return max(rows, int(fitting))
            rows, run = ends[run] - start, run + 1
        return rows

    return affordable


def cut_for_own_loop(step: Draws, sides: Indices | None, cutter: Cutter) -> list[Indices]:
    """The places in the step of each part's rows, in whole rounds: DDP hangs unless every rank runs each.

    `sides` are the lengths of the step's rows. Where the rows don't go round, the last parts are empty.
    """
    places = np.arange(len(step))
    parts = [part.rows for part in replace(cutter, lengths=sides).cut(Draws(0, places, places))]
    return parts + [places[:0]] * (-len(parts) % cutter.world_size)


def fill_batches(
    draws: Draws, lengths: Indices | None, max_rows: int | None, max_tokens: int | None
) -> Iterator[Draws]:
    """The fewest batches within both limits, longest rows first. A row over `max_tokens` goes alone."""
    if lengths is not None:
        draws = draws[np.argsort(-lengths[draws.rows], kind="stable")]
    start = 0
    while start < len(draws):
        rows = max_rows or len(draws)
        if lengths is not None and max_tokens:
            rows = max(1, min(rows, max_tokens // int(lengths[draws.rows[start]])))
        yield draws[start : start + rows]
        start += rows
