"""Loads a rank's "share" of each step: the micro-batches of that step which the rank computes.

Before each row is read, the global generators are seeded from the row's position in the epoch. So its
augmentation does not depend on which rank or worker reads it, or on what that one read before.
"""

import pickle
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import tee
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from .drawing import Draws
from .order import Purpose, key, keys
from .seeding import generators_restored, seed_generators
from .wrappers import set_epoch

Collate = Callable[[list[Any]], Any]

_FOR_WORKERS = ("timeout", "prefetch_factor", "persistent_workers", "multiprocessing_context")


class Indexable(Protocol):
    """A map-style dataset: anything with a length and `dataset[row]`."""

    def __len__(self) -> int: ...
    def __getitem__(self, row: Any, /) -> Any: ...


class MicroBatch(NamedTuple):
    """The input of one forward and backward pass."""

    draws: Draws
    """Which rows it holds."""
    batch: Any
    """What the collate function made of them."""
    noise_seed: int
    """Pass it to `seed_generators` before the forward pass, and dropout is the same on any rank."""


@dataclass(frozen=True)
class Share:
    """One rank's micro-batches of one step. Ranks take them in turn, so a rank may have none."""

    step: Draws
    """The rows of the whole step, on all ranks."""
    count: int
    """How many micro-batches the step has on all ranks together."""
    micro_batches: dict[int, MicroBatch]
    """This rank's micro-batches, by their index in the step."""
    on_device: dict[int, Any] = field(default_factory=dict)
    """The batches that have been copied to the device ahead of time, by the same index."""


class ShareLoader:
    """Loads and collates the rows that it is told to, through a torch DataLoader.

    Args:
        dataset: A map-style dataset.
        collate: Turns a list of items into a batch. None is torch's `default_collate`.
        seed: The run's seed, from which each row's is derived.
        workers: DataLoader's `num_workers`.
        transform: Applied to each item, under the row's seed.
        train: Whether to pass each new epoch to the dataset's `set_epoch`, if it has one.
        **options: Passed to DataLoader.
    """

    def __init__(
        self,
        dataset: Indexable,
        collate: Collate | None,
        seed: int,
        workers: int = 0,
        transform: Callable[[Any], Any] | None = None,
        train: bool = True,
        **options: Any,
    ) -> None:
        if not workers:
            # torch refuses these without workers, so a script would break on a smaller machine.
            options = {name: value for name, value in options.items() if name not in _FOR_WORKERS}
        self.dataset, self._jobs = dataset, _Jobs()
        self._loader = DataLoader(
            _Fetch(dataset, collate or default_collate, seed, transform, train),
            sampler=self._jobs,
            # Each index is a whole micro-batch, which _Fetch collates itself, under a seed.
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            # Without a generator of its own, each pass would take a number from the caller's.
            generator=torch.Generator(),
            **options,
        )

    def batches(self, parts: Iterable[Draws | None]) -> Generator[MicroBatch]:
        """Yields a micro-batch for each of the `parts`, in order. A part that is None yields None."""
        self._jobs.parts = parts
        for loaded in self._loader:
            if isinstance(loaded, Exception):
                raise loaded
            yield loaded

    def shares(
        self, steps: Iterable[Draws], cut: Callable[[Draws], list[Draws]], rank: int, world_size: int
    ) -> Generator[Share]:
        """Yields this rank's share of each step.

        Args:
            steps: The steps, such as `Plan.steps()` gives.
            cut: Cuts a step into micro-batches, such as `Cutter.cut`.
            rank: This process's rank. It takes micro-batches rank, rank + world_size, and so on.
            world_size: The number of ranks.
        """
        # Workers prefetch, so they read a copy of the iterator.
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
class _Fetch(Dataset[MicroBatch | Exception | None]):
    """The dataset as a worker sees it: indexed by a micro-batch's draws, it returns them collated."""

    dataset: Indexable
    collate: Collate
    seed: int
    transform: Callable[[Any], Any] | None
    train: bool
    epoch: int | None = None

    def __getitem__(self, draws: Draws | None) -> MicroBatch | Exception | None:
        try:
            return None if draws is None else self._load(draws)
        except Exception as error:
            if not get_worker_info() or not _survives_pickling(error):
                raise
            # DataLoader would raise a copy with the traceback pasted into its message.
            error.add_note(f"In a loader worker:\n{traceback.format_exc()}")
            return error

    def _load(self, draws: Draws) -> MicroBatch:
        if self.train and draws.epoch != self.epoch:
            # Here, it reaches the copy of the dataset that a persistent worker holds.
            set_epoch(self.dataset, draws.epoch)
            self.epoch = draws.epoch
        row_seeds = keys(key(self.seed, Purpose.ROW, draws.epoch), draws.positions).tolist()
        # A position is drawn once an epoch, so the first one names the micro-batch.
        first = int(draws.positions[0])
        with generators_restored():
            items = []
            for place, row in enumerate(draws.rows.tolist()):
                seed_generators(row_seeds[place])
                index = row if draws.size is None else (row, draws.size)
                item = self.dataset[index] if draws.items is None else draws.items[place]
                items.append(self.transform(item) if self.transform else item)
            seed_generators(key(self.seed, Purpose.COLLATE, draws.epoch, first))
            batch = self.collate(items)
        return MicroBatch(draws.without_items(), batch, key(self.seed, Purpose.NOISE, draws.epoch, first))


def _survives_pickling(error: Exception) -> bool:
    try:
        return str(pickle.loads(pickle.dumps(error))) == str(error)
    except Exception:
        return False


def _unchanged(item: Any) -> Any:
    return item
