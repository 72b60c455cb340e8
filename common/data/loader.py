"""`make_loader`: a replacement for DataLoader and DistributedSampler in a training loop of one's own."""

import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import chain, tee
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset

from .batching import Cutter, cut_for_own_loop
from .drawing import Draws, Identity, Mixture, check_whole
from .environment import auto_workers
from .epochs import Resumable, is_distributed
from .fetching import Collate, Indexable, Lengths, MicroBatch, measure
from .gathering import gather_in_order
from .latest import OfLatestBatch, watched_pass
from .order import Indices
from .plan import Phase, Plan
from .ranks import Agreement, Place, find_place, refuse_unseeded
from .shares import ShareLoader, prefetched
from .streams import Stream, StreamPlan

_LIGHTNING = ("lightning", "pytorch_lightning")
# The arguments of DataLoader that would override the plan, and ours for the same purpose.
_INSTEAD = {
    "batch_size": "global_batch, the rows of a whole step over all ranks",
    "num_workers": "workers",
    "num_replicas": "world_size",
    "generator": "seed",
    "sampler": "weights or subset, or DistributedProxySampler in a DataLoader",
    "batch_sampler": "lengths, or DistributedProxySampler in a DataLoader",
}


class _Turn(NamedTuple):
    """One micro-batch of this rank's, before it is loaded."""

    step: Draws
    mine: Draws
    """Empty if the step has no rows left for this rank. A filler of weight 0 is loaded then."""
    ends_step: bool


class Loader(Resumable):
    """Yields this rank's micro-batches of each step, collated. Build one with `make_loader`.

    Each `for` loop over it is one epoch, and the next loop reshuffles. All ranks get equally many batches,
    since DDP hangs otherwise: a rank for which a step has no rows gets a "filler", a repeated row whose
    `weight` is 0. `weight`, `token_weight`, `ends_step`, `size` and `noise_seed` describe the latest batch,
    so they are refused to code that reads batches ahead.
    """

    weight = OfLatestBatch(1.0)
    """Multiply the batch's mean loss by this. DDP's average is then the mean over all of the step's rows."""
    token_weight = OfLatestBatch(1.0)
    """As `weight`, for a loss that is a mean over tokens. The last of each row's `lengths` counts them."""
    ends_step = OfLatestBatch(True)
    """Whether to step the optimizer after this batch. False while gradients are still to be accumulated."""
    size: Any = None
    """The current phase's `size`, such as an image resolution."""
    noise_seed = OfLatestBatch(0)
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
        device: torch.device | None,
        fingerprint: str | None,
        allow_none: bool,
    ) -> None:
        self.plan, self.batches, self.cutter, self.train = plan, batches, cutter, train
        self._place, self.rank, self.world_size = place, place.rank, place.size
        self._device, self._fingerprint, self._allow_none = device, fingerprint, allow_none
        self._agreement = Agreement("training" if train else "evaluation", place)
        # For `gather`: the positions in each batch of the last pass, and those that have loaded as None.
        self._evaluated: tuple[list[Indices], list[int]] = [], []
        self._counts_whole_epochs = False
        # This caches `len` as (epoch, first step, batches), since counting micro-batches cuts every step.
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
        """The dataset or stream that was given to `make_loader`."""
        return self.plan.stream if isinstance(self.plan, StreamPlan) else self.batches.dataset

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes to the position in a `state_dict()` from any world size. The next pass starts there."""
        if isinstance(self.plan, StreamPlan):
            refuse_unseeded(self.plan.stream)
        super().load_state_dict(state)
        # Lightning reads `len` once, just after loading, and takes it for the length of every epoch. It calls
        # no hook, and makes the same calls as a hand-written loop, so only the caller's module tells.
        self._counts_whole_epochs = any(name in sys.modules for name in _LIGHTNING) and (
            sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in _LIGHTNING
        )
        if self._counts_whole_epochs and state["consumed"] and not self._has_length():
            raise ValueError(
                "Lightning reads a loader without a length one batch ahead, so a resume in mid-epoch would"
                " skip that batch. Use samestep.lightning.SameStep, or a checkpoint from an epoch's end."
            )

    def _has_length(self) -> bool:
        with suppress(TypeError):
            return len(self) >= 0
        return False

    def __len__(self) -> int:
        """The number of batches that the next pass yields on this rank. After a resume, those left."""
        start = 0 if self._counts_whole_epochs else self._pass_start
        has_limits = self.cutter.device_batch or self.cutter.device_tokens
        if not has_limits and (self.cutter.micro_batches or 0) <= self.world_size:  # One batch for each step.
            return max(0, len(self.plan.epoch(self.epoch)) - start)
        if isinstance(self.plan, StreamPlan):
            raise TypeError("the number of micro-batches in a stream is not known before its end")
        if not self._counted or self._counted[:2] != (self.epoch, start):
            self._counted = self.epoch, start, sum(1 for _ in self._turns(start))
        return self._counted[2]

    def _turns(self, start: int) -> Iterator[_Turn]:
        """This rank's micro-batches, from step `start` to the epoch's end."""
        for number, step in enumerate(self.plan.epoch(self.epoch).steps(start), start):
            if step.items is not None and not self._fingerprint:
                self._agreement.check_stream(step.epoch, number, step.items)
            # Without a limit on tokens, evaluation keeps the rows in order within a step too.
            sides = self.plan.sides_of(step) if self.train or self.cutter.device_tokens else None
            mine = cut_for_own_loop(step, sides, self.cutter)[self.rank :: self.world_size]
            for count, part in enumerate(mine, 1):
                yield _Turn(step, step[part], count == len(mine))

    def _what_is_held(self) -> Identity:
        if isinstance(self.plan, StreamPlan) or self._fingerprint:
            return self.identity
        first = next(self.plan.epoch(self.epoch).steps())
        return self.identity | {f"the rows' content in epoch {self.epoch}": self.batches.digest(first)}

    def __iter__(self) -> Generator[Any]:
        self._place.confirm()
        self._agreement.check("start", self._what_is_held)
        epoch, consumed = self.plan.epoch(self.epoch), self._pass_start
        evaluated: list[Indices] = []
        missing: list[int] = []
        # Workers prefetch, so they read a copy of the iterator, and the position counts only what is yielded.
        for_workers, for_fillers, turns = tee(self._turns(consumed), 3)
        # The filler is the step's first row.
        loaded = self.batches.batches(turn.mine or turn.step[:1] for turn in for_workers)
        finished = False
        try:
            with closing(loaded), watched_pass(self) as watched:
                filled = map(self._or_filler, loaded, for_fillers)
                parts = prefetched(filled, self._device) if self._device else filled
                for part, turn in zip(parts, turns, strict=True):
                    # This leaves out a filler, and the rows that have loaded as None.
                    is_there = np.isin(turn.mine.positions, part.draws.positions)
                    self._weigh(turn.mine[np.flatnonzero(is_there)], turn.step)
                    self.ends_step, self.noise_seed = turn.ends_step, part.noise_seed
                    self.size = turn.step.size
                    # Counted here, so that a look at the first batch during a pass disturbs nothing.
                    if turn.ends_step:
                        consumed += 1
                    if not self.train:
                        evaluated.append(turn.mine.positions[is_there])
                        missing += turn.mine.positions[~is_there].tolist()
                    self._consumed, self._evaluated = consumed, (evaluated, missing)
                    watched.hand_out()
                    yield part.batch
            finished = True
        except GeneratorExit:
            # Many loops stop at len() and never ask for more. A look at the first batch is no pass, though.
            with suppress(TypeError):  # A stream may have no length.
                finished = consumed == len(epoch) > 1
        # If the loop has called set_epoch during the pass, its choice stands.
        if finished and self.epoch == epoch.number:
            self.dropped = epoch.dropped
            self._move_to(self.epoch + 1 if self.train else self.epoch)

    def _or_filler(self, loaded: MicroBatch, turn: _Turn) -> MicroBatch:
        if not self._allow_none and len(loaded.draws) < len(turn.mine):
            row = turn.mine.rows[~np.isin(turn.mine.positions, loaded.draws.positions)][0]
            raise ValueError(
                f"row {row} has loaded as None. The other ranks can't know that, so the step's mean would be"
                " too small. Leave such rows out beforehand, as with subset=, or give make_loader"
                " allow_none=True to count each as a loss of 0."
            )
        if loaded.draws:
            return loaded
        return self.batches.or_filler(loaded, chain([turn.step], self.plan.epoch(turn.step.epoch).steps()))

    def _weigh(self, mine: Draws, step: Draws) -> None:
        """A weight is the batch's part of the step, times the world size, which DDP's average divides by."""
        self.weight = self.token_weight = len(mine) * self.world_size / len(step)
        if mine and (sides := self.plan.sides_of(step)) is not None and sides[:, -1].any():
            own = cast(Indices, self.plan.sides_of(mine))
            self.token_weight = float(own[:, -1].sum() * self.world_size / sides[:, -1].sum())

    def gather(self, outputs: Any) -> Any:
        """All-gathers the outputs of an evaluation pass. Every rank must call it.

        Args:
            outputs: For each batch of the last pass, a tensor, array or list with an item per row, or a dict
                or tuple of those. All the items in one sequence will do too.

        Returns:
            One item for each row, in dataset order and without fillers, on every rank's CPU. They come as a
                list where their shapes differ, or where rows have loaded as None, which keep their places.
        """
        if self.train:
            raise ValueError("gather needs a loader made with train=False")
        return gather_in_order(outputs, self._evaluated[0], self._place, self._evaluated[1])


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
    weights: ArrayLike | Mixture | None = None,
    replacement: bool = True,
    subset: ArrayLike | None = None,
    repeats: int = 1,
    min_rows: int = 1,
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
    allow_none: bool = False,
    **options: Any,
) -> Loader:
    """Builds a loader whose steps hold the same rows and augmentation on any number of ranks.

    Call it on every rank with the same arguments, after joining the process group:

        loader = make_loader(dataset, global_batch=256)
        for x, y in loader:
            (loss_of(model(x), y) * loader.weight).backward()

    Args:
        dataset: A map-style dataset, or a stream: an iterable, or a function that returns one. Every rank
            must see the whole of it. A stream takes no `weights`, `subset`, `repeats`, `epoch_size` or
            `phases`.
        global_batch: The rows in one optimizer step, over all ranks and micro-batches. It need not divide by
            the world size.
        seed: Decides the order and the augmentation. It must be the same on every rank.
        train: False is for evaluation. It gives each row once, in order, and allows `Loader.gather`.
        shuffle: Whether each epoch has a new random order. The default is the value of `train`.
        drop_last: Leaves out the rows at an epoch's end that don't fill a step.
        max_tokens: Instead of `global_batch`, the most tokens in a step, not counting padding. Needs
            `lengths`.
        lengths: A length for each row, or several, such as a source's and a target's; or a function that
            gives them for one item, which reads the dataset once. A stream takes only a function.
        group_by_length: In training with `lengths`, puts rows of similar length in one step, to pad less.
        weights: A sampling weight for each row, such as `class_balanced_weights` gives, or a `Mixture`.
        replacement: Whether a weight for each row may draw it more than once in an epoch.
        subset: The indices of the rows to use, or a fraction of the rows, which the seed chooses once.
        repeats: Draws each row this many times in succession, each with its own augmentation. The epoch keeps
            its length.
        min_rows: The fewest rows in a step or micro-batch, such as 2 for BatchNorm. A shorter tail joins the
            step before, except in a stream.
        epoch_size: The rows drawn in an epoch. The default is as many as there are to use.
        phases: Changes of batch size, resolution or subset in the course of the run; see `Phase`.
        shuffle_buffer: For a stream, about how many rows are read and shuffled at a time.
        micro_batches: Cuts each step into this many micro-batches over all ranks, the same way on any world
            size. Step the optimizer when `Loader.ends_step` is true.
        device_batch: Instead of `micro_batches`, the most rows in a micro-batch. A larger step is
            accumulated.
        device_tokens: Instead of `micro_batches`, the most tokens in a micro-batch, padding included. Needs
            `lengths`.
        split: False gives every rank all the rows, as if it were the only process.
        rank: This process's global rank. By default, it and `world_size` come from torch.distributed, Horovod
            or the launcher's variables.
        world_size: The number of data-parallel ranks. Give it together with `rank`.
        local_rank: A script's `--local_rank`. It only tells whether the run is distributed: -1 means that it
            is not.
        group: The torch.distributed group to split the data over, if not the default one.
        transform: Applied to each item, in the workers and under the row's seed. Decode a stream's items
            here, since every rank reads the whole stream but transforms only its own rows.
        collate_fn: Turns a list of items into a batch. The default is torch's `default_collate`.
        workers: DataLoader's `num_workers` for each rank, or "auto" to fit the cores. It changes no result.
        device: Moves each batch there. For CUDA, batches are pinned and copied one ahead.
        fingerprint: Names the data's content, so that `load_state_dict` refuses other data of the same size.
            Ranks then compare it instead of their rows. The default is the dataset's `fingerprint` attribute.
        allow_none: A row that loads as None is left out of its batch, and counts as a loss of 0 in the step's
            mean. By default it is an error.
        **options: Passed to torch's DataLoader, such as `timeout`, `prefetch_factor` or `persistent_workers`.
    """
    for name in options.keys() & _INSTEAD.keys():
        raise TypeError(f"make_loader takes no {name}; use {_INSTEAD[name]}")
    if options.get("in_order") is False:
        raise ValueError("in_order=False would mix the rows of different steps")
    redraws = weights is not None or repeats != 1 or epoch_size or phases
    if not train and (redraws or drop_last or shuffle):
        raise ValueError(
            "train=False gives every row once and in order, so it takes no weights, drop_last, shuffle,"
            " repeats, epoch_size or phases"
        )
    check_whole(1, micro_batches=micro_batches, device_batch=device_batch, device_tokens=device_tokens)
    check_whole(1, min_rows=min_rows)
    if micro_batches and (device_batch or device_tokens):
        raise ValueError("give either micro_batches, or device_batch and device_tokens")
    if device_tokens and lengths is None:
        raise ValueError("device_tokens needs the rows' lengths")
    place = find_place(rank, world_size, group=group, local_rank=local_rank) if split else Place(0, 1)

    planning: dict[str, Any] = {
        "global_batch": global_batch,
        "max_tokens": max_tokens,
        "drop_last": drop_last,
        "seed": seed,
        "shuffle": train if shuffle is None else shuffle,
        "group_by_length": group_by_length and train and lengths is not None,
    }
    plan: Plan | StreamPlan
    if _is_indexable(dataset):
        rows = cast(Indexable, dataset)
        planning.update(weights=weights, replacement=replacement, subset=subset, repeats=repeats)
        planning.update(epoch_size=epoch_size, phases=phases, min_rows=min_rows)
        plan = Plan(len(rows), lengths=measure(rows, lengths), **planning)
    elif redraws or subset is not None or not (lengths is None or callable(lengths)):
        raise ValueError(
            "a stream takes lengths only as a function, and no weights, subset, repeats, epoch_size or phases"
        )
    elif place.size > 1 and is_distributed(dataset):
        raise ValueError("this stream is split over ranks already; give the whole one, or split=False")
    else:
        if place.size > 1:
            refuse_unseeded(dataset)
        rows = ()  # A stream's items travel with its steps, so there is nothing to index.
        plan = StreamPlan(cast(Stream, dataset), lengths, shuffle_buffer, **planning)

    target = None if device is None else torch.device(device)
    options.setdefault("pin_memory", target is not None and target.type == "cuda")
    count = auto_workers(place.size) if workers == "auto" else workers
    check_whole(0, workers=count)
    batches = ShareLoader(rows, collate_fn, seed, count, transform, train, **options)
    cutter = Cutter(None, micro_batches, place.size, device_batch, device_tokens, min_rows)
    if fingerprint is None and isinstance(own := getattr(dataset, "fingerprint", None), str):
        fingerprint = own
    return Loader(plan, batches, cutter, place, train, target, fingerprint, allow_none)


def _is_indexable(dataset: Any) -> bool:
    has_rows = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return has_rows and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
