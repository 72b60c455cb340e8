"""Samplers for code that builds its own DataLoader. Ranks take the positions of one sequence in turn."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain
from operator import length_hint
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import Sampler

from .batching import Cutter, cut_for_own_loop
from .drawing import Drawing, Draws, Identity, Mixture, check_whole
from .epochs import Resumable, is_distributed, parts_of, set_epoch
from .fetching import Indexable, Lengths, measure
from .order import Indices, Purpose, key
from .plan import Plan
from .ranks import Agreement, arrangement, find_place
from .seeding import GENERATORS, generators_restored, reseed, seed_generators

_CHUNK = 65_536


class DistributedSampler(Resumable, torch.utils.data.DistributedSampler[int]):
    """torch's sampler, but it reshuffles by itself, resumes on any world size, and holds no list of rows.

    Args:
        dataset: Anything with a length.
        num_replicas: The world size. By default, it and `rank` are detected.
        rank: This process's global rank.
        shuffle: Whether each epoch has a new random order.
        seed: Decides the order. It must be the same on every rank.
        drop_last: Leaves out the last rows, where they don't divide among the ranks.
        even_divisible: Without `drop_last`, repeats the first rows so that all ranks get as many. False, for
            evaluation, gives some ranks one row fewer instead.
        group: The torch.distributed group to split the data over, if not the default one.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        even_divisible: bool = True,
        group: Any = None,
    ) -> None:
        place = find_place(rank, num_replicas, group=group)
        self._place, self._agreement = place, Agreement(type(self).__name__, place)
        self.dataset, self.num_replicas, self.rank = cast(Any, dataset), place.size, place.rank
        self.shuffle, self.seed = shuffle, seed
        self.drop_last, self.even_divisible = drop_last, even_divisible
        self.drawing = self._drawing(len(dataset))
        if drop_last and len(self.drawing) < place.size:
            raise ValueError(f"drop_last leaves nothing: {len(self.drawing)} rows for {place.size} ranks")
        self._chunk: Iterator[Any] = iter(())

    def _drawing(self, rows: int) -> Drawing:
        return Drawing(rows, seed=self.seed, shuffle=self.shuffle)

    @property
    def identity(self) -> Identity:
        return self.drawing.identity | {"unit": "rows"}

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """What this pass yields on all ranks together."""
        left = max(0, self._epoch_size() - self._pass_start)
        if self.drop_last:
            return left - left % self.num_replicas
        return left + (-left % self.num_replicas if self.even_divisible else 0)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(range(self.rank, self.total_size, self.num_replicas))

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        # Chained lists, since a generator's step for each index would cost more than the permutation.
        return chain.from_iterable(self._chunks())

    def _chunks(self) -> Iterator[Iterator[Any]]:
        self._place.confirm()
        self._compare_with_other_ranks()
        epoch, start = self._latest_pass = self.epoch, self._pass_start
        size, stride = self._epoch_size(), self.num_replicas
        mine = range(start + self.rank, start + self.total_size, stride)

        def rows(part: range) -> list[Any]:
            return self._rows_at(epoch, np.arange(part.start, part.stop, stride) % size)

        for first in range(0, len(mine) - 1, _CHUNK):
            part = mine[:-1][first : first + _CHUNK]
            self._chunk, self._consumed = iter(rows(part)), start + (first + len(part)) * stride
            yield self._chunk
        last = rows(mine[-1:])
        # Before the last row and not after it, since many loops stop at len() and never ask for more.
        self._move_to(epoch + 1)
        yield iter(last)

    def _compare_with_other_ranks(self) -> None:
        self._agreement.check("start", lambda: self.identity | {"the rows' order": arrangement(self.dataset)})

    def _move_to(self, epoch: int, consumed: int = 0) -> None:
        super()._move_to(epoch, consumed)
        self._chunk = iter(())

    def _epoch_size(self) -> int:
        return len(self.drawing)

    def _rows_at(self, epoch: int, positions: Indices) -> list[Any]:
        return self.drawing.rows_at(epoch, positions).tolist()

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Workers read ahead, so with them give the rows that this rank has `consumed` in this pass."""
        if consumed is None:
            return self._state(self.epoch, self._consumed - length_hint(self._chunk) * self.num_replicas)
        return self._state_after(consumed, self.num_replicas)


class DistributedWeightedRandomSampler(DistributedSampler):
    """One weighted draw from the whole dataset, split over the ranks, so the weights hold at any size.

    Args:
        weights: A sampling weight for each row, or a `Mixture`.
        num_samples_per_rank: The draws in an epoch on each rank.
        replacement: Whether a row may be drawn more than once in an epoch.
        num_samples: The draws in an epoch on all ranks together. The default is the number of rows.
        generator: Its initial seed replaces `seed`.
        shuffle: Ignored. MONAI's callers pass it.

    The other arguments are `DistributedSampler`'s.
    """

    def __init__(
        self,
        dataset: Sized,
        weights: ArrayLike | Mixture,
        num_samples_per_rank: int | None = None,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        replacement: bool = True,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        even_divisible: bool = True,
        group: Any = None,
    ) -> None:
        check_whole(1, num_samples_per_rank=num_samples_per_rank, num_samples=num_samples)
        if num_samples and num_samples_per_rank:
            raise ValueError("give either num_samples or num_samples_per_rank")
        self.weights, self.replacement = weights, replacement
        self._in_all, self._per_rank = num_samples, num_samples_per_rank
        seed = seed if generator is None else generator.initial_seed()
        super().__init__(
            dataset, num_replicas, rank, True, seed, drop_last, even_divisible=even_divisible, group=group
        )

    def _drawing(self, rows: int) -> Drawing:
        size = self._per_rank * self.num_replicas if self._per_rank else self._in_all
        return Drawing(
            rows, seed=self.seed, weights=self.weights, replacement=self.replacement, epoch_size=size
        )


class DistributedProxySampler(DistributedSampler):
    """Splits what any sampler, or batch sampler, yields among the ranks.

    Every rank runs the `sampler` under the same seed, set in torch, NumPy and `random` and in the generators
    that it holds as attributes. It must draw from no other source of chance. The other arguments are
    `DistributedSampler`'s.
    """

    def __init__(
        self,
        sampler: Iterable[Any],
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        seed: int = 0,
        drop_last: bool = False,
        even_divisible: bool = True,
        group: Any = None,
    ) -> None:
        if is_distributed(sampler):
            raise ValueError(f"this {type(sampler).__name__} is split over ranks already")
        self.sampler, self.seed = sampler, seed
        self._listed: tuple[int, Sequence[Any]] | None = None
        self._orders: dict[int, str] = {}
        rows = range(len(self._epoch_of_sampler(0)))
        super().__init__(
            rows, num_replicas, rank, False, seed, drop_last, even_divisible=even_divisible, group=group
        )

    @property
    def identity(self) -> Identity:
        return super().identity | {"sampler": type(self.sampler).__name__}

    def _state(self, epoch: int, consumed: int) -> dict[str, Any]:
        return super()._state(epoch, consumed) | {"order": self._orders.get(epoch) if consumed else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        # A sampler that shuffles in place, or counts its passes, gets there only through the epochs before.
        if not type(self.sampler).__module__.startswith("torch."):
            for epoch in range(self.epoch):
                self._epoch_of_sampler(epoch)
        self._epoch_of_sampler(self.epoch)
        if state.get("order") not in (None, self._orders[self.epoch]):
            raise ValueError(
                f"the sampler does not give epoch {self.epoch} in the order that the state counts in"
            )

    def _compare_with_other_ranks(self) -> None:
        self._agreement.check("start", lambda: self.identity | {"the rows' order": arrangement(self.sampler)})
        self._epoch_of_sampler(self.epoch)
        self._agreement.check(str(self.epoch), lambda: {"the sampler's order": self._orders[self.epoch]})

    def _epoch_size(self) -> int:
        return len(self._epoch_of_sampler(self.epoch))

    def _rows_at(self, epoch: int, positions: Indices) -> list[Any]:
        listed = self._epoch_of_sampler(epoch)
        return [listed[position] for position in positions.tolist()]

    def _epoch_of_sampler(self, epoch: int) -> Sequence[Any]:
        if self._listed is None or self._listed[0] != epoch:
            seed = key(self.seed, Purpose.FOREIGN_SAMPLER, epoch)
            with generators_restored():
                seed_generators(seed)
                _seed_held_generators(self.sampler, seed)
                set_epoch(self.sampler, epoch)
                listed = list(self.sampler)
            if not listed:
                raise ValueError(f"the sampler is empty in epoch {epoch}, or can be read only once")
            self._listed = epoch, listed
            self._orders[epoch] = hashlib.sha256(repr(listed).encode()).hexdigest()[:16]
        return self._listed[1]


def _seed_held_generators(sampler: Any, seed: int) -> None:
    for held in (each for part in parts_of(sampler) for each in getattr(part, "__dict__", {}).values()):
        if isinstance(held, GENERATORS):
            reseed(held, seed >> 32 if isinstance(held, random.Random) else seed)


class BucketBatchSampler(Resumable, Sampler[list[int]]):
    """A `batch_sampler` that groups rows of similar length, and gives all ranks about the same work.

    A rank with long rows gets fewer of them, so multiply each batch's mean loss by its entry in
    `loss_weights()`. Where a step has fewer rows than there are ranks, the others repeat one at weight 0.

    `num_replicas` is the world size. The other arguments are `make_loader`'s, and `**planning` takes those
    that `Plan` has too, such as `seed` or `drop_last`.
    """

    def __init__(
        self,
        dataset: Indexable,
        global_batch: int | None = None,
        *,
        lengths: Lengths,
        max_tokens: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        group: Any = None,
        **planning: Any,
    ) -> None:
        place = find_place(rank, num_replicas, group=group)
        self._place, self.num_replicas, self.rank = place, place.size, place.rank
        planning.setdefault("group_by_length", True)
        planning.update(global_batch=global_batch, max_tokens=max_tokens)
        self.plan = Plan(len(dataset), lengths=measure(dataset, lengths), **planning)
        self._agreement = Agreement(type(self).__name__, place)

    @property
    def sampler(self) -> "BucketBatchSampler":
        """Lightning and Accelerate look here for `set_epoch`."""
        return self

    @property
    def identity(self) -> Identity:
        return self.plan.identity | {"unit": "steps"}

    def __len__(self) -> int:
        return max(0, len(self.plan.epoch(self.epoch)) - self._pass_start)

    def __iter__(self) -> Iterator[list[Any]]:
        self._place.confirm()
        self._agreement.check("start", lambda: self.identity)  # The lengths stand for the rows.
        epoch, start = self._latest_pass = self.epoch, self._pass_start
        last = start + len(self)
        if start == last:
            self._move_to(epoch + 1)
        for number, (step, mine) in enumerate(self._steps_and_my_rows(epoch, start), start + 1):
            self._consumed = number
            if number == last:
                # Before the last batch and not after it, since many loops stop at len().
                self._move_to(epoch + 1)
            rows = (mine or step[:1]).rows.tolist()
            yield rows if step.size is None else [(row, step.size) for row in rows]

    def loss_weights(self) -> list[float]:
        """A factor for each batch's mean loss in the coming pass. DDP's average is then the step's mean."""
        steps = self._steps_and_my_rows(self.epoch, self._pass_start)
        return [len(mine) * self.num_replicas / len(step) for step, mine in steps]

    def _steps_and_my_rows(self, epoch: int, start: int) -> Iterator[tuple[Draws, Draws]]:
        cutter = Cutter(world_size=self.num_replicas)
        for step in self.plan.epoch(epoch).steps(start):
            parts = cut_for_own_loop(step, self.plan.sides_of(step), cutter)
            yield step, step[parts[self.rank]]

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Workers read ahead, so with them give the batches that the loop has `consumed` in this pass."""
        return super().state_dict() if consumed is None else self._state_after(consumed)
