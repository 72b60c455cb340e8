"""The plan as a loader for a training loop of one's own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from .batching import Cutter
from .plan import Draws, Plan
from .ranks import find_rank
from .shares import Collate, Indexable, ShareLoader

_STATE_FORMAT = 1


class Loader:
    """Yields this rank's share of each step, collated. A finished pass advances `epoch`."""

    def __init__(self, plan: Plan, batches: ShareLoader, rank: int, world_size: int, train: bool) -> None:
        self.plan, self.rank, self.world_size, self.train = plan, rank, world_size, train
        self.epoch = 0
        self.weight = 1.0
        """Times the current batch's mean loss, this makes DDP's average the mean over the whole step."""
        self._batches = batches
        self._cutter = Cutter(plan.lengths if train else None, micro_batches=world_size)
        self._pass_start = self._handed_out = 0

    def __len__(self) -> int:
        return len(self.plan.epoch(self.epoch)) - self._pass_start

    def __iter__(self) -> Iterator[Any]:
        self._handed_out = self._pass_start
        steps = self.plan.epoch(self.epoch).steps(self._pass_start)
        for share in self._batches.shares(steps, self._cut_with_fillers, self.rank, self.world_size):
            mine = share.micro_batches[self.rank]
            is_filler = self.rank >= len(share.step)
            self.weight = 0.0 if is_filler else len(mine.draws) * self.world_size / len(share.step)
            self._handed_out += 1
            yield mine.batch
        self._pass_start = self._handed_out = 0
        if self.train:
            self.epoch += 1

    def _cut_with_fillers(self, step: Draws) -> list[Draws]:
        """DDP hangs unless every rank runs every step, so a rank without rows repeats one."""
        parts = self._cutter.cut(step)
        return parts + [step[:1]] * (self.world_size - len(parts))

    def gather(self, outputs: Sequence[Any]) -> Any:
        """Every rank's outputs in dataset order, without fillers, on every rank.

        `outputs` has an entry for each batch of a `train=False` pass: a tensor, array or list with an
        item per row. The result is of the same kind, and on the CPU.
        """
        if self.train:
            raise ValueError("gather needs a loader made with train=False")
        steps = list(self.plan.epoch(0).steps())
        sizes = [len(self._cut_with_fillers(step)[self.rank]) for step in steps]
        if [len(output) for output in outputs] != sizes:
            raise ValueError(
                f"gather needs one output for each of {len(sizes)} batches, with an item per row"
            )
        mine = [output.detach().cpu() if isinstance(output, torch.Tensor) else output for output in outputs]
        by_rank: list[Any] = [mine] * self.world_size
        if self.world_size > 1:
            if not dist.is_initialized() or dist.get_world_size() != self.world_size:
                raise ValueError(f"gather needs a process group of {self.world_size} ranks")
            dist.all_gather_object(by_rank, mine)
        parts = [theirs[index] for index, step in enumerate(steps) for theirs in by_rank[: len(step)]]
        if isinstance(parts[0], torch.Tensor):
            return torch.cat(parts)
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)
        return [item for part in parts for item in part]

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far. It is the same on every rank."""
        position = {"epoch": self.epoch, "steps": self._handed_out}
        return {"format": _STATE_FORMAT, **position, "plan": dict(self.plan.identity)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") != _STATE_FORMAT:
            raise ValueError(f"this is not a loader's state of format {_STATE_FORMAT}")
        now = self.plan.identity
        if changes := [
            f"{name} was {old}, is {now[name]}" for name, old in state["plan"].items() if old != now[name]
        ]:
            raise ValueError(f"the state is from other data or settings: {'; '.join(changes)}")
        self.epoch = state["epoch"]
        self._pass_start = self._handed_out = state["steps"]


def make_loader(
    dataset: Indexable,
    global_batch: int | None = None,
    *,
    seed: int = 0,
    train: bool = True,
    max_tokens: int | None = None,
    lengths: ArrayLike | None = None,
    group_by_length: bool = True,
    weights: ArrayLike | None = None,
    drop_last: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    workers: int = 0,
    collate_fn: Collate | None = None,
    **options: Any,
) -> Loader:
    """A loader whose steps are the same on any number of ranks. Further keywords go to DataLoader.

    `global_batch` or `max_tokens` is the size of a whole step, over all ranks. With `lengths`, a step
    holds rows of like length, unless `group_by_length` is off. `train=False` gives each row once, in order.
    """
    if not train and (weights is not None or drop_last):
        raise ValueError("train=False gives every row once, so it takes neither weights nor drop_last")
    rank, world_size = find_rank(rank, world_size)
    plan = Plan(
        len(dataset),
        global_batch=global_batch,
        max_tokens=max_tokens,
        seed=seed,
        shuffle=train,
        lengths=lengths,
        group_by_length=group_by_length and train and lengths is not None,
        weights=weights,
        drop_last=drop_last,
    )
    return Loader(plan, ShareLoader(dataset, collate_fn, seed, workers, **options), rank, world_size, train)
