"""Loads one rank's share of each step, every row under its own seed."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from .order import Purpose, key, keys
from .plan import Draws
from .seeding import generators_restored, seed_generators

Collate = Callable[[list[Any]], Any]


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, row: int, /) -> Any: ...


class MicroBatch(NamedTuple):
    draws: Draws
    batch: Any
    noise_seed: int
    """For what is random in computing the batch, such as dropout."""


@dataclass(frozen=True)
class Share:
    """A rank's micro-batches of one step. Ranks take them in turn, so a rank may have none."""

    step: Draws
    count: int
    """How many micro-batches the step has on all ranks together."""
    micro_batches: dict[int, MicroBatch]
    """This rank's, by their index in the step."""


class ShareLoader:
    """Turns draws into collated batches. Further keywords go to torch's DataLoader."""

    def __init__(
        self, dataset: Indexable, collate: Collate | None, seed: int, workers: int = 0, **options: Any
    ) -> None:
        self._jobs = _Jobs()
        self._loader = DataLoader(
            _Fetch(dataset, collate or default_collate, seed),
            sampler=self._jobs,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            # Without a generator of its own, each pass would take a number from the caller's.
            generator=torch.Generator(),
            **options,
        )

    def batches(self, parts: Iterable[Draws | None]) -> Generator[MicroBatch]:
        self._jobs.parts = parts
        yield from self._loader

    def shares(
        self, steps: Iterable[Draws], cut: Callable[[Draws], list[Draws]], rank: int, world_size: int
    ) -> Generator[Share]:
        # Workers run ahead, so they get a copy of the stream.
        for_workers, cuts = tee((step, cut(step)) for step in steps)
        # An empty share is a job too, or an idle rank would search the whole run for work to prefetch.
        nothing: list[Draws | None] = [None]
        batches = self.batches(job for _, parts in for_workers for job in parts[rank::world_size] or nothing)
        try:
            for step, parts in cuts:
                mine = {index: next(batches) for index in range(rank, len(parts), world_size)}
                if not mine:
                    next(batches)
                yield Share(step, len(parts), mine)
        finally:
            batches.close()


class _Jobs:
    """A sampler whose content can be swapped between passes, while the workers stay."""

    parts: Iterable[Draws | None] = ()

    def __iter__(self) -> Iterator[Draws | None]:
        return iter(self.parts)


@dataclass
class _Fetch(Dataset[MicroBatch | None]):
    dataset: Indexable
    collate: Collate
    seed: int

    def __getitem__(self, draws: Draws | None) -> MicroBatch | None:
        if draws is None:
            return None
        row_seeds = keys(key(self.seed, Purpose.ROW, draws.epoch), draws.positions)
        # A position is drawn once an epoch, so the first one names the micro-batch.
        first = int(draws.positions[0])
        with generators_restored():
            items = []
            for row, row_seed in zip(draws.rows.tolist(), row_seeds.tolist(), strict=True):
                seed_generators(row_seed)
                items.append(self.dataset[row])
            seed_generators(key(self.seed, Purpose.COLLATE, draws.epoch, first))
            return MicroBatch(draws, self.collate(items), key(self.seed, Purpose.NOISE, draws.epoch, first))


def _unchanged(item: Any) -> Any:
    return item
