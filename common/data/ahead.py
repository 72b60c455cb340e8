"""Tells a dataset which rows it will be asked for next, so that a slow source can fetch them meanwhile.

A dataset takes part by having a method `read_ahead(rows)`. Each call lists all the rows that this process is
about to read, in order, and replaces the list before. It must not change what any row gives.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from .drawing import Draws

# At 2 ms a row, these hide an answer that takes a quarter of a second.
_ROWS_AHEAD = 128


class Job(NamedTuple):
    """A micro-batch to load, with the rows that its reader is about to read, its own first."""

    draws: Draws | None
    rows_ahead: list[int]


def reads_ahead(dataset: Any) -> bool:
    """Whether it has `read_ahead`, or is one of torch's own wrappers around a dataset that does."""
    if type(dataset) is Subset:
        return reads_ahead(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return any(map(reads_ahead, dataset.datasets))
    return callable(getattr(dataset, "read_ahead", None))


def read_ahead(dataset: Any, rows: Sequence[int]) -> None:
    """Passes the rows on to each dataset in there that can use them."""
    if not reads_ahead(dataset):
        return
    if type(dataset) is Subset:
        read_ahead(dataset.dataset, [int(dataset.indices[row]) for row in rows])
    elif type(dataset) is ConcatDataset:
        firsts = [0, *dataset.cumulative_sizes]
        by_part: list[list[int]] = [[] for _ in dataset.datasets]
        for row in rows:
            number = bisect_right(dataset.cumulative_sizes, row)
            by_part[number].append(row - firsts[number])
        for part, its_rows in zip(dataset.datasets, by_part, strict=True):
            read_ahead(part, its_rows)
    else:
        dataset.read_ahead(rows)


def with_rows_ahead(parts: Iterable[Draws | None], readers: int) -> Iterator[Job]:
    """DataLoader deals jobs to its workers in turn, so a reader's next one is `readers` places on."""
    waiting: deque[Draws | None] = deque()
    rows = 0

    def next_job() -> Job:
        mine = [draws for draws in islice(waiting, 0, None, readers) if draws]
        return Job(waiting.popleft(), [row for draws in mine for row in draws.rows.tolist()])

    for part in parts:
        waiting.append(part)
        rows += _size(part)
        while len(waiting) > readers and rows - _size(waiting[0]) >= readers * _ROWS_AHEAD:
            rows -= _size(waiting[0])
            yield next_job()
    while waiting:
        yield next_job()


def _size(part: Draws | None) -> int:
    """An empty job counts too, or an idle rank would search the whole run for rows."""
    return len(part) if part else 1
