"""The plan's steps as a batch sampler, for code that builds its own DataLoader."""

from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import ArrayLike
from torch.utils.data import Sampler

from ..batching import Cutter, cut_for_own_loop
from ..checks import check_whole
from ..drawing import Draws, Identity
from ..plan import Plan
from ..position import Resumable
from ..ranks import find_place
from ..seeding import generators_restored, seed_generators
from ..shares import Indexable

Lengths = ArrayLike | Callable[[Any], Any]
"""A length, or several, for each row; or a function that gives them for one item of the dataset."""


def measure(dataset: Indexable, lengths: Lengths | None) -> ArrayLike | None:
    if not callable(lengths):
        return lengths
    # Under one seed, so that all ranks get the same lengths from a dataset that crops at random.
    with generators_restored():
        seed_generators(0)
        return [lengths(dataset[row]) for row in range(len(dataset))]


class BucketBatchSampler(Resumable, Sampler[list[int]]):
    """Yields this rank's rows of each step: of like length, and at like cost to the other ranks'.

    `global_batch` or `max_tokens` is the size of a whole step. Where a step has fewer rows than there
    are ranks, the others repeat one, with a loss weight of 0. Further keywords go to Plan.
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
        sizes: dict[str, Any] = {
            "global_batch": global_batch,
            "max_tokens": max_tokens,
            "group_by_length": True,
        }
        self.plan = Plan(len(dataset), lengths=measure(dataset, lengths), **sizes | planning)
        self._latest_pass = (0, 0)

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
        epoch, start = self._latest_pass = self.epoch, self._pass_start
        last = start + len(self)
        if start == last:
            self._move_to(epoch + 1)
        for number, (step, mine) in enumerate(self._shares(epoch, start), start + 1):
            self._consumed = number
            if number == last:
                # Before the last batch and not after it, since many loops stop at len().
                self._move_to(epoch + 1)
            rows = (mine or step[:1]).rows.tolist()
            yield rows if step.size is None else [(row, step.size) for row in rows]

    def loss_weights(self) -> list[float]:
        """For each batch of the coming pass, what makes DDP's average of mean losses the step's mean."""
        shares = self._shares(self.epoch, self._pass_start)
        return [len(mine) * self.num_replicas / len(step) for step, mine in shares]

    def _shares(self, epoch: int, start: int) -> Iterator[tuple[Draws, Draws]]:
        cutter = Cutter(world_size=self.num_replicas)
        for step in self.plan.epoch(epoch).steps(start):
            yield step, step[cut_for_own_loop(step, self.plan.sides_of(step), cutter)[self.rank]]

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Workers read ahead of the loop, so with them give the batches `consumed` in this pass."""
        if consumed is None:
            return super().state_dict()
        check_whole(0, consumed=consumed)
        epoch, start = self._latest_pass if consumed else (self.epoch, self._pass_start)
        return self._state(epoch, start + consumed)
