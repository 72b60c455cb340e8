"""Cuts a step into micro-batches, of like length inside and like cost between."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .order import Indices
from .plan import Draws


@dataclass(frozen=True, eq=False)
class Cutter:
    """Cuts steps into `micro_batches` parts, or fewer where a step has too few rows for that.

    With `micro_batches` given, the cut depends on nothing else, so it is the same on any hardware.
    Otherwise the count is the smallest multiple of `world_size` that keeps each part within
    `device_batch` rows and `device_tokens` padded tokens.
    """

    lengths: Indices | None = None
    micro_batches: int | None = None
    world_size: int = 1
    device_batch: int | None = None
    device_tokens: int | None = None
    min_rows: int = 1

    def cut(self, step: Draws) -> list[Draws]:
        count = min(self.micro_batches or self._count_that_fits(step), max(1, len(step) // self.min_rows))
        if count == 1:
            return [step]
        if self.lengths is None:
            return [step[part] for part in np.array_split(np.arange(len(step)), count)]
        step = longest_first(step, self.lengths)
        max_rows = None if self.micro_batches else self.device_batch
        # Where min_rows leaves too few parts for the row limit, min_rows wins.
        max_rows = max(max_rows or len(step), -(-len(step) // count))
        bounds = _balanced_bounds(self.lengths[step.rows].tolist(), count, self.min_rows, max_rows)
        return [step[start:stop] for start, stop in pairwise(bounds)]

    def _count_that_fits(self, step: Draws) -> int:
        needed = -(-len(step) // (self.device_batch or len(step)))
        if self.device_tokens:
            needed = sum(1 for _ in fill_batches(step, self.lengths, self.device_batch, self.device_tokens))
        return -(-needed // self.world_size) * self.world_size


def longest_first(draws: Draws, lengths: Indices) -> Draws:
    return draws[np.argsort(-lengths[draws.rows], kind="stable")]


def fill_batches(
    draws: Draws, lengths: Indices | None, max_rows: int | None, max_tokens: int | None
) -> Iterator[Draws]:
    """The fewest batches within both limits, longest rows first. A row over `max_tokens` goes alone."""
    if lengths is not None:
        draws = longest_first(draws, lengths)
    start = 0
    while start < len(draws):
        rows = max_rows or len(draws)
        if lengths is not None and max_tokens:
            rows = max(1, min(rows, max_tokens // int(lengths[draws.rows[start]])))
        yield draws[start : start + rows]
        start += rows


def _balanced_bounds(lengths: list[int], count: int, min_rows: int, max_rows: int) -> list[int]:
    """Bounds of `count` runs of the falling `lengths`, such that the largest padded run is least."""

    def bounds_within(cost: int) -> list[int]:
        bounds = [0]
        for later_parts in reversed(range(count)):
            start = bounds[-1]
            rows = max(min_rows, min(max_rows, cost // lengths[start]))
            bounds.append(min(start + rows, len(lengths) - later_parts * min_rows))
        return bounds

    low, high = sum(lengths) // count, lengths[0] * -(-len(lengths) // count)
    while low < high:
        middle = (low + high) // 2
        if bounds_within(middle)[-1] == len(lengths):
            high = middle
        else:
            low = middle + 1
    return bounds_within(high)
