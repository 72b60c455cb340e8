"""The plan as a loader for a training loop of one's own."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import tee
from typing import Any, Literal, cast

import torch
from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset

from .batching import Cutter, cut_for_own_loop
from .checks import check_whole
from .drawing import Draws, Identity
from .drop_in import lightning
from .drop_in.buckets import Lengths, measure
from .gathering import gather_in_order
from .machine import auto_workers
from .order import Indices
from .phases import Phase
from .plan import Plan
from .position import Resumable
from .ranks import Place, find_place
from .shares import Collate, Indexable, ShareLoader
from .streams import Stream, StreamPlan
from .transfer import prefetched
from .wrappers import is_distributed


@dataclass(frozen=True)
class _Turn:
    """One batch of this rank's."""

    step: Draws
    mine: Draws
    """Empty for a filler."""
    ends_step: bool


class Loader(Resumable):
    """Yields this rank's share of each step, collated. The attributes below describe the latest batch."""

    weight = 1.0
    """Times the batch's mean loss, this makes DDP's average the mean over the step's rows. 0 for a filler."""
    token_weight = 1.0
    """The same for a mean over tokens, as the last of each row's `lengths` counts them."""
    ends_step = True
    """False while more micro-batches of this step follow."""
    size: Any = None
    """The phase's."""
    noise_seed = 0
    """For `seed_generators`: at equal `micro_batches`, dropout then agrees on any world size."""
    dropped = 0
    """The rows that `drop_last` left out of the last finished pass."""

    def __init__(
        self,
        plan: Plan | StreamPlan,
        batches: ShareLoader,
        cutter: Cutter,
        place: Place,
        train: bool,
        device: torch.device | None = None,
        fingerprint: str | None = None,
    ) -> None:
        self.plan, self.rank, self.world_size, self.train = plan, place.rank, place.size, train
        self._batches, self._cutter, self._place = batches, cutter, place
        self._device, self._fingerprint = device, fingerprint
        self._evaluated: list[Indices] = []
        self._counts_whole_epochs = False
        self._counted: tuple[int, int, int] | None = None

    @property
    def identity(self) -> Identity:
        return self.plan.identity | {"fingerprint": self._fingerprint, "unit": "steps"}

    @property
    def sampler(self) -> "Loader":
        """Loops written for a DataLoader call `loader.sampler.set_epoch`."""
        return self

    @property
    def dataset(self) -> Any:
        return self.plan.stream if isinstance(self.plan, StreamPlan) else self._batches.dataset

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._counts_whole_epochs = lightning.is_the_caller()

    def __len__(self) -> int:
        """The batches of the coming pass."""
        cutter, start = self._cutter, 0 if self._counts_whole_epochs else self._pass_start
        if not (cutter.device_batch or cutter.device_tokens or (cutter.micro_batches or 0) > self.world_size):
            return max(0, len(self.plan.epoch(self.epoch)) - start)
        if isinstance(self.plan, StreamPlan):
            raise TypeError("the number of micro-batches in a stream is not known before its end")
        if not self._counted or self._counted[:2] != (self.epoch, start):
            self._counted = self.epoch, start, sum(1 for _ in self._turns(start))
        return self._counted[2]

    def _turns(self, start: int) -> Iterator[_Turn]:
        for step in self.plan.epoch(self.epoch).steps(start):
            # Without a limit on tokens, evaluation keeps the rows in order within a step too.
            sides = self.plan.sides_of(step) if self.train or self._cutter.device_tokens else None
            mine = cut_for_own_loop(step, sides, self._cutter)[self.rank :: self.world_size]
            for number, part in enumerate(mine, 1):
                yield _Turn(step, step[part], number == len(mine))

    def __iter__(self) -> Generator[Any]:
        self._place.confirm()
        epoch, consumed, evaluated = self.plan.epoch(self.epoch), self._pass_start, list[Indices]()
        # Workers run ahead, so they get a copy of the stream.
        for_workers, turns = tee(self._turns(consumed))
        loaded = self._batches.batches(turn.mine or turn.step[:1] for turn in for_workers)
        finished = False
        try:
            with closing(loaded):
                parts = prefetched(loaded, self._device) if self._device else loaded
                for part, turn in zip(parts, turns, strict=True):
                    self._describe(turn, part.noise_seed)
                    # Counted here, so that a look at the first batch during a pass disturbs nothing.
                    consumed += turn.ends_step
                    evaluated += [] if self.train else [turn.mine.positions]
                    self._consumed, self._evaluated = consumed, evaluated
                    yield part.batch
            finished = True
        except GeneratorExit:
            # Many loops stop at len() and never ask for more. A look at the first batch is no pass, though.
            with suppress(TypeError):
                finished = consumed == len(epoch) > 1
        if finished and self.epoch == epoch.number:
            self.dropped = epoch.dropped
            self._move_to(self.epoch + self.train)

    def _describe(self, turn: _Turn, noise_seed: int) -> None:
        self.weight = self.token_weight = len(turn.mine) * self.world_size / len(turn.step)
        if turn.mine and (sides := self.plan.sides_of(turn.step)) is not None and sides[:, -1].any():
            mine = cast(Indices, self.plan.sides_of(turn.mine))
            self.token_weight = float(mine[:, -1].sum() * self.world_size / sides[:, -1].sum())
        self.ends_step, self.size, self.noise_seed = turn.ends_step, turn.step.size, noise_seed

    def gather(self, outputs: Any) -> Any:
        """Every rank's outputs of the last pass in dataset order, without fillers, on every rank's CPU.

        `outputs` lists, for each batch, a tensor, array or list with an item per row, or a dict or tuple
        of those; or it holds all those items in one sequence. Rows of unequal shapes come back as a list.
        """
        if self.train:
            raise ValueError("gather needs a loader made with train=False")
        return gather_in_order(outputs, self._evaluated, self._place)


def make_loader(
    dataset: Indexable | Stream,
    global_batch: int | None = None,
    *,
    seed: int = 0,
    train: bool = True,
    shuffle: bool | None = None,
    drop_last: bool = False,
    max_tokens: int | None = None,
    lengths: Lengths | None = None,
    group_by_length: bool = True,
    weights: ArrayLike | None = None,
    replacement: bool = True,
    subset: ArrayLike | None = None,
    repeats: int = 1,
    epoch_size: int | None = None,
    phases: Sequence[Phase] = (),
    shuffle_buffer: int = 1000,
    micro_batches: int | None = None,
    device_batch: int | None = None,
    device_tokens: int | None = None,
    split: bool = True,
    rank: int | None = None,
    world_size: int | None = None,
    local_rank: int | None = None,
    group: Any = None,
    transform: Callable[[Any], Any] | None = None,
    collate_fn: Collate | None = None,
    workers: int | Literal["auto"] = 0,
    device: torch.device | str | int | None = None,
    fingerprint: str | None = None,
    **options: Any,
) -> Loader:
    """A loader whose steps are the same on any number of ranks. docs/data.md describes each keyword.

    `global_batch` or `max_tokens` is the size of a whole step, over all ranks. `train=False` gives each
    row once, in order. Further keywords, such as `timeout` or `prefetch_factor`, go to DataLoader.
    """
    _refuse_replaced(options)
    redraws = weights is not None or repeats != 1 or epoch_size or phases
    if not train and (redraws or drop_last or shuffle):
        raise ValueError(
            "train=False gives every row once and in order, so it takes no weights, drop_last, shuffle,"
            " repeats, epoch_size or phases"
        )
    check_whole(1, micro_batches=micro_batches, device_batch=device_batch, device_tokens=device_tokens)
    if micro_batches and (device_batch or device_tokens):
        raise ValueError("give either micro_batches, or device_batch and device_tokens")
    if device_tokens and lengths is None:
        raise ValueError("device_tokens needs the rows' lengths")
    place = find_place(rank, world_size, group=group, local_rank=local_rank) if split else Place(0, 1)

    steps: dict[str, Any] = {"global_batch": global_batch, "max_tokens": max_tokens, "drop_last": drop_last}
    steps |= {"seed": seed, "shuffle": train if shuffle is None else shuffle}
    steps |= {"group_by_length": group_by_length and train and lengths is not None}
    plan: Plan | StreamPlan
    if _is_indexable(dataset):
        rows = cast(Indexable, dataset)
        steps |= {"weights": weights, "replacement": replacement, "subset": subset, "repeats": repeats}
        plan = Plan(len(rows), lengths=measure(rows, lengths), phases=phases, epoch_size=epoch_size, **steps)
    elif redraws or subset is not None or not (lengths is None or callable(lengths)):
        raise ValueError(
            "a stream takes lengths only as a function, and no weights, subset, repeats, epoch_size or phases"
        )
    elif place.size > 1 and is_distributed(dataset):
        raise ValueError("this stream is split over ranks already; give the whole one, or split=False")
    else:
        rows, plan = (), StreamPlan(cast(Stream, dataset), lengths=lengths, buffer=shuffle_buffer, **steps)

    target = None if device is None else torch.device(device)
    options.setdefault("pin_memory", target is not None and target.type == "cuda")
    count = auto_workers(place.size) if workers == "auto" else workers
    check_whole(0, workers=count)
    batches = ShareLoader(rows, collate_fn, seed, count, transform, train, **options)
    cutter = Cutter(None, micro_batches, place.size, device_batch, device_tokens)
    if fingerprint is None and isinstance(own := getattr(dataset, "fingerprint", None), str):
        fingerprint = own
    return Loader(plan, batches, cutter, place, train, target, fingerprint)


def _is_indexable(dataset: Any) -> bool:
    return not isinstance(dataset, IterableDataset) and all(
        hasattr(dataset, name) for name in ("__len__", "__getitem__")
    )


def _refuse_replaced(options: dict[str, Any]) -> None:
    instead = {
        "batch_size": "global_batch, the rows of a whole step over all ranks",
        "num_workers": "workers",
        "num_replicas": "world_size",
        "generator": "seed",
        "sampler": "weights or subset, or DistributedProxySampler in a DataLoader",
        "batch_sampler": "lengths, or DistributedProxySampler in a DataLoader",
    }
    for name in options.keys() & instead.keys():
        raise TypeError(f"make_loader takes no {name}; use {instead[name]}")
    if options.get("in_order") is False:
        raise ValueError("in_order=False would mix the rows of different steps")
