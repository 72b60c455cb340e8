"""A `Run` inside another trainer's loop: what `samestep.transformers` and `samestep.lightning` share.

The host keeps its loop, optimizer, schedule, callbacks and checkpoints. But one item of its training loader
is now a whole optimizer step, and the adapter takes that step's passes where the host would have taken one.
So the host counts the same steps and epochs on any world size, and has nothing to accumulate or reduce.
"""

import inspect
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import cache
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import data

from ..data import Loader, MicroBatch, Plan, environment, make_loader
from ..runtime.errors import InputError, UsageError
from ..world import DistributedWorld, World
from . import trial
from .guards import Guard
from .run import Progress, Run, _differences
from .step import Step

T = TypeVar("T")
_MEAN = 1  # How autograd records reduction="mean".


@dataclass(frozen=True)
class Options:
    """What an adapter adds to its host's arguments. `Run` describes them."""

    global_batch: int
    micro_batches: int | None = None
    exact: bool = False
    threads: int = 1
    moving_averages: tuple[str, ...] = ()
    fingerprint: str | None = None

    @classmethod
    def take_from(cls, arguments: dict[str, Any]) -> "Options":
        if "global_batch" not in arguments:
            raise UsageError("SameStep needs global_batch=, the rows of one optimizer step over all ranks")
        return cls(**{name: arguments.pop(name) for name in cls.__dataclass_fields__ if name in arguments})


class HostedRun(Run):
    """Its checkpoints are a small part of the host's, and it is the host that says when it ends."""

    is_over = False
    steps_per_epoch: int | None = None
    """Where the host ends an epoch early. The rest of that epoch's rows are left out."""

    def _loaded_steps(self, epochs: int | None, max_steps: int | None) -> Generator[Step]:
        progress = self.progress
        while not self.is_over:
            if progress.steps_in_epoch == self.steps_per_epoch:
                progress.epoch, progress.steps_in_epoch = progress.epoch + 1, 0
            with closing(super()._loaded_steps(epochs, max_steps)) as steps:
                while not self.is_over and progress.steps_in_epoch != self.steps_per_epoch:
                    yield next(steps)

    def _resume(self, folder: Path) -> None:
        """Only a trial gives it a folder. Even there, the checkpoints and the schedule are the host's."""
        self._guard = Guard(self.replica, None, {})

    def _writes(self) -> bool:
        return False

    def go_on_from(self, saved: Mapping[str, Any] | None) -> None:
        """Takes what `place` gave, or None at the run's start."""
        is_known = self._identity["fingerprint"] or not isinstance(self.plan, Plan)
        rows = self._identity["first rows"] = (
            None if is_known else self.loader.digest(next(self.plan.steps()))
        )
        if not saved:
            return
        plan = dict(saved["plan"])
        # Another processor may round an augmentation otherwise.
        if (
            not (rows and plan["first rows"])
            or saved["layout"]["platform"] != self.place()["layout"]["platform"]
        ):
            plan["first rows"] = rows
        if changes := _differences(plan, self._identity):
            raise InputError(f"the checkpoint is of a run with other data or settings ({changes})")
        self.progress, self.replica.bad_steps = Progress(**saved["progress"]), saved["bad_steps"]
        self.replica.buffers.load_state_dict(saved["buffers"])
        self.replica.buffers.begin()
        self.replica.buffers.write(saved["statistics"].to(self.device))
        self.note_changes_since(saved["layout"])

    def place(self) -> dict[str, Any]:
        """What the host's checkpoint lacks. One of PEFT's adapters lacks even BatchNorm's statistics."""
        buffers = self.replica.buffers
        kept = {"buffers": buffers.state_dict(), "statistics": buffers.read().cpu()}
        return self._place_in_plan() | kept | {"bad_steps": self.replica.bad_steps}


class MicroBatches(list[Any]):
    """A whole step as the host's callbacks see it: this rank's micro-batches, of which there may be none."""


class WholeSteps:
    """Takes the place of the host's training loader. It has a length, so that no host reads it ahead.

    Args:
        loader: The user's own, which says what to load and in which order.
        options: The adapter's.
        model: What is trained.
        world: The host's ranks.
        seed: The run's.
        max_steps: The host's, or -1. A stream of unknown length counts as one epoch of so many steps.
        optimizer_and_scaler: Asked at the first step, since a host wants the length before it makes them.
        save: Writes the host's checkpoint between two steps. All ranks call it, as before a stop.
        steps_per_epoch: The host's limit, also asked at the first step. A stream goes on regardless.
    """

    step: Step
    """The one that was handed out last."""
    saved: Mapping[str, Any] | None = None
    """What `state` gave for the checkpoint from which the host goes on."""

    def __init__(
        self,
        loader: Any,
        options: Options,
        model: nn.Module,
        world: World,
        seed: int,
        max_steps: int,
        optimizer_and_scaler: Callable[[], tuple[Optimizer, Any]],
        save: Callable[[], object],
        steps_per_epoch: Callable[[], int | None] = lambda: None,
    ) -> None:
        loading: dict[str, Any] = loading_of(loader) | order_of(loader) | {"seed": seed}
        loading["min_rows"] = 1 + any(isinstance(each, nn.BatchNorm1d) for each in model.modules())
        if not options.micro_batches:
            loading["device_batch"] = loader.batch_size
        self.dataset, self.batch_size = loader.dataset, options.global_batch
        plan = make_loader(self.dataset, self.batch_size, split=False, **loading).plan
        try:
            self._length = len(plan.epoch(0))
        except TypeError:
            if max_steps < 0:
                raise UsageError("the training data has no length, so SameStep needs max_steps") from None
            self._length, steps_per_epoch = max_steps, lambda: None
        self._run: HostedRun | None = None

        def start() -> Generator[Step]:
            optimizer, scaler = optimizer_and_scaler()
            state = {"scaler": scaler} if scaler else {}
            run = HostedRun(
                model, optimizer, self.dataset, state=state, world=world, **asdict(options), **loading
            )
            run.go_on_from(self.saved)
            run.steps_per_epoch = steps_per_epoch()
            self._run, self._before = run, asdict(run.progress)
            for step in run.steps(max_steps=sys.maxsize):
                yield step
                self._before = asdict(run.progress)
                if step.requests[0] or (trial.current and trial.current.saves_after(step.number)):
                    save()
                    world.gather(None)  # The launcher would end rank 0 when another rank exits.

        self._steps = start()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[MicroBatches]:
        # The host stops at the length. A plain loop would close the steps when it drops this iterator.
        while True:
            self.step = next(self._steps)
            yield MicroBatches(part.batch for part in self.step.share.micro_batches.values())

    def take(self, steps_taken: int, one_pass: Callable[[Any], T]) -> list[T]:
        """Calls `one_pass` for each of this rank's micro-batches. Returns all ranks' results, in order."""
        step = self.step
        if step.number != steps_taken + 1:
            raise UsageError(
                f"the trainer has taken {steps_taken} steps, but the rows of step {step.number} are next."
                " Nothing else may read its training loader, or change its count of steps."
            )
        step.replica.has_unused_gradient = False  # Its hook comes before a closure computes the gradient.
        results = {}
        for batch in step:
            result = one_pass(batch)
            if not step.is_repeat:
                results[step.index] = result
        for theirs in step.replica.world.gather(results):
            results |= theirs
        return [results[index] for index in sorted(results)]

    def refuse_class_weights(self, loss: Tensor, remedy: str) -> None:
        """For a loss that came without a count. A mean with class weights is over neither rows nor labels."""
        if self.step.number > 1:
            return
        nodes: list[Any] = [loss.grad_fn]
        seen = {None, loss.grad_fn}
        while nodes and (node := nodes.pop()):
            if node.name().startswith("NllLoss") and node._saved_reduction == _MEAN:
                weights = node._saved_weight
                is_weighted = weights is not None and weights.min() != weights.max()
                refuse({f"class weights, whose mean is over the labels' weights. {remedy}": is_weighted})
            earlier = {each for each, _ in node.next_functions} - seen
            seen |= earlier
            nodes += earlier

    def state(self, steps_taken: int) -> Mapping[str, Any] | None:
        """For the host's checkpoint, which it may write when it has loaded a step but not yet taken it."""
        if not self._run:
            return self.saved
        place = self._run.place()
        return place if self._run.progress.step == steps_taken else place | {"progress": self._before}

    def finish(self) -> None:
        """After the host's last step, checks that the ranks agree, and ends the loader's workers."""
        if self._run and self.step.has_begun:
            self._run.is_over, self.step.requests = True, [False] * len(self.step.requests)
            next(self._steps, None)

    def close(self) -> None:
        """Ends the steps, if `finish` has not."""
        if self._run and self._run.replica.step and not self.step.is_finished:
            self.step.undo_passes()  # The host may yet save, after an interrupt.
        # The host deals with its own failures, so no rank is to be waited for at exit.
        with replaced(self._run._guard, left_early=lambda step: None) if self._run else nullcontext():
            self._steps.close()


def loading_of(loader: Any) -> dict[str, Any]:
    """How a DataLoader loads and collates, as `make_loader`'s arguments."""
    if not isinstance(loader, data.DataLoader):
        raise UsageError(f"SameStep needs a plain DataLoader, and has been given a {type(loader).__name__}")
    if loader.batch_size is None:
        raise UsageError(
            "SameStep forms the batches, so give the DataLoader a batch_size, and no batch_sampler"
        )
    same = ("collate_fn", "pin_memory", "timeout", "prefetch_factor", "multiprocessing_context")
    return {name: getattr(loader, name) for name in same} | {"workers": loader.num_workers}


def order_of(loader: Any) -> dict[str, Any]:
    """What a DataLoader's sampler does, as `make_loader`'s arguments."""
    sampler, rows, order = loader.sampler, loader.dataset, {"drop_last": loader.drop_last}
    kind = type(sampler)
    if isinstance(rows, data.IterableDataset) or kind is data.SequentialSampler:
        return order | {"shuffle": False}
    if kind is data.RandomSampler and not sampler.replacement and len(sampler) == len(rows):
        return order
    if kind is data.WeightedRandomSampler:
        draws = {"replacement": sampler.replacement, "epoch_size": sampler.num_samples}
        return order | draws | {"weights": sampler.weights.numpy()}
    if kind is data.SubsetRandomSampler:
        return order | {"subset": [int(row) for row in sampler.indices]}
    if kind.__name__ == "LengthGroupedSampler":
        return order | {"lengths": list(sampler.lengths)}
    raise UsageError(
        f"SameStep can't give this {kind.__name__}'s order on any number of ranks. Use shuffle=True or False,"
        " a WeightedRandomSampler or a SubsetRandomSampler."
    )


class EvaluationBatches:
    """A DataLoader's rows in order, each once, in batches that don't depend on the world size.

    The ranks take the batches in turn. Random augmentation and masking are the same at every evaluation.
    """

    def __init__(self, loader: Any, world: World) -> None:
        loading = loading_of(loader)
        self.dataset, self.batch_size, self._world = loader.dataset, loader.batch_size, world
        subset = order_of(loader).get("subset")
        self._loader: Loader = make_loader(
            self.dataset, self.batch_size, train=False, split=False, subset=subset, **loading
        )

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[MicroBatch | None]:
        """Yields an item for every batch, which is None for another rank's."""
        rank, size = self._world.rank, self._world.size
        planned = enumerate(self._loader.plan.epoch(0).steps())
        return self._loader.batches.batches(rows if n % size == rank else None for n, rows in planned)

    def results(self, compute: Callable[[MicroBatch], T]) -> Iterator[T]:
        """Yields every batch's result on every rank, and holds only one round of them at a time."""
        parts = iter(self)
        while turn := list(islice(parts, self._world.size)):
            mine = [compute(part) for part in turn if part and part.draws]
            for theirs in self._world.gather(mine):
                yield from theirs


def world_of(device: torch.device, size: int) -> World:
    """The ranks that the host has joined."""
    if size > 1:
        return _distributed(device, torch.distributed.group.WORLD)
    if environment.starter() and (claim := environment.claimed_rank()) and claim.size > 1:
        raise UsageError(
            f"{claim.size} processes were started, but the trainer has not joined them, so each would train"
            " alone. Without GPUs, give transformers use_cpu=True. Give Lightning devices= and num_nodes=."
        )
    return World(device)


@cache
def _distributed(device: torch.device, group: object) -> World:
    return DistributedWorld(device, *environment.local_place())


def refuse(unsupported: Mapping[str, object]) -> None:
    """Takes, for each thing that would break a promise, a sentence about it and whether it is in use."""
    for what, is_used in unsupported.items():
        if is_used:
            raise UsageError(f"SameStep can't keep the run the same with {what}")


def require_hooks(host: str, tested: str, holder: object, hooks: Mapping[str, str]) -> None:
    """Refuses a version of the host that lacks a method that we rely on, or has changed its parameters."""
    for path, expected in hooks.items():
        try:
            found = [
                name for name in inspect.signature(attrgetter(path)(holder)).parameters if name != "self"
            ]
        except AttributeError:
            found = None
        if found != expected.split():
            raise UsageError(
                f"SameStep doesn't know {host}, whose {path} has changed. Update samestep, or"
                f" install {tested}."
            )


@contextmanager
def replaced(holder: object, **attributes: Any) -> Iterator[None]:
    """Sets attributes for a while. Set on an instance, they also come before a subclass's own methods."""
    own = vars(holder)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
