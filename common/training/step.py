"""`Stepper`: takes the core's step for an objective, and adds precision, clipping and the update."""

import gc
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from common.core import Replica, Step, pieces
from common.core.gradients import BucketReducer, Reducer
from common.core.state import Stateful
from common.data import MicroBatch, Share
from common.data.seeding import HeldGenerators
from common.runtime.errors import InputError
from common.settings import Settings
from common.training.base_weights import BaseWeights
from common.training.graphs.passes import GraphedPasses
from common.training.hardware import RankTimes, autocast, configure
from common.training.losses import MeanOfSums, WholeStepLoss
from common.training.task import Objective, WholeStepObjective
from common.training.updates import Updater, WeightAverage
from common.world import World

log = logging.getLogger(__name__)

_GROWTH_STEPS = 2000


@dataclass(frozen=True)
class StepResult:
    """The same on every rank, `data_wait` excepted."""

    terms: dict[str, float]
    """The terms of the loss, each a mean over the whole step."""
    grad_norm: float
    """Before clipping."""
    skipped: str | None
    """Why the weights were left alone."""
    requests: list[bool]
    """For each request given, whether any rank made it."""
    data_wait: float = field(default=0.0, compare=False)
    """The seconds for which this rank's device stood idle while the next step was loaded."""
    rank_seconds: Sequence[float] = field(default=(), compare=False)
    """With several ranks, how long each took to load and compute its part of the step before this one."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The objective's terms that are only logged."""
    fingerprint: str | None = None
    """With --exact, a digest of the gradient's bits."""

    @property
    def loss(self) -> float:
        return sum(self.terms.values())


@dataclass
class _LossScale:
    """For fp16. All ranks see the same overflows, so all hold the same scale."""

    value: float = 2.0**16
    steps_since_change: int = 0

    def update(self, step: Step) -> None:
        self.steps_since_change += not step.skipped
        if step.has_overflowed or self.steps_since_change == _GROWTH_STEPS:
            self.value, self.steps_since_change = self.value * (0.5 if step.has_overflowed else 2), 0


class Stepper:
    """Takes optimizer steps. The model must already be on the world's device.

    `state` is what else `state_dict` is to hold, by name.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        objective: Objective | WholeStepObjective,
        settings: Settings,
        world: World,
        state: Mapping[str, Stateful] | None = None,
    ) -> None:
        settings.check_step()
        configure(settings.threads, settings.exact, settings.tf32)
        self.model, self.optimizer, self.objective = model, optimizer, objective
        self.settings, self.world = settings, world
        self.updater = Updater(optimizer)
        self.replica = Replica(
            model, optimizer, world, settings.seed, settings.exact, state, objective.moving_averages
        )
        self.replica.fills_unused = True  # So that a run is the same with graphs or shards as without.
        self._holders = {"model": model, "objective": objective, "others": self.replica.others}
        self.replica.generators = HeldGenerators(**self._holders)
        self.base = BaseWeights.of(model)
        if self.base.digests:  # All ranks have rank 0's weights by now.
            self.base.digests = world.from_main(self.base.digests)
        self.average = WeightAverage(model, settings, self.base.names)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}
        self._scale = _LossScale() if settings.precision == "fp16" else None
        self._times, self._steps_taken = RankTimes(world), 0
        self._graphs: GraphedPasses | None = None
        self.writers = World(world.device) if world.is_main else None
        """The ranks that write a checkpoint together, if this is one of them."""

        self.loss: MeanOfSums | WholeStepLoss
        if isinstance(objective, WholeStepObjective):
            self.loss = WholeStepLoss(model, objective, world, settings.seed)
        else:
            self.loss = MeanOfSums(model, objective)
        self._prepare_passes()

    def _prepare_passes(self) -> None:
        if self.settings.sharding().shard:
            raise InputError("a Stepper does not --shard its model. Use common.training.sharding's.")
        if self.settings.compile:
            if not (isinstance(self.loss, MeanOfSums) and isinstance(self.objective, Objective)):
                raise InputError("a whole-step loss refuses --compile, whose two passes may draw other masks")
            dynamic = None if self.objective.steady_shapes else True
            self.loss.sums = torch.compile(self.loss.sums, dynamic=dynamic)

    @cached_property
    def _reducer(self) -> Reducer:
        """Made on first use, since its buffers are large, and CUDA graphs bring their own."""
        return BucketReducer(self._parameters, self.world, self.settings.exact)

    def use_graphs(self) -> None:
        """Call this on all ranks before the first step, where `graphs.passes.obstacle` has found none.

        Only `train()` does, since a loop of one's own may change anything between two steps.
        """
        assert isinstance(self.loss, MeanOfSums)
        changes = self.replica.buffers.tensors
        self._graphs = GraphedPasses(self.loss, self.settings, self.world, self._holders, changes)

    def step(
        self,
        share: Share,
        lr: float,
        requests: Sequence[bool] = (),
        load_next: Callable[[], object] | None = None,
    ) -> StepResult:
        """Every rank calls this with its own micro-batches of one step.

        `lr` is the rate for the optimizer as a whole; groups that have other rates keep their ratio.
        `requests`, such as to stop, travel with the loss, so that all ranks act on them at one step.
        `load_next` is called once the step's work is queued, so that it runs while the GPU computes.
        """
        return self.take(Step(self.replica, share, self._steps_taken + 1, requests, load_next), lr)

    def take(self, step: Step, lr: float) -> StepResult:
        """As `step`, for one that a `Run` has handed out."""
        if thawed := next((name for name, each in self._frozen.items() if each.requires_grad), None):
            raise InputError(
                f"{thawed} was frozen when training began, so the ranks would not sum its gradient."
                " Leave it trainable from the start, or end the run and --fork it with that layer unfrozen."
            )
        self._steps_taken = step.number
        self.optimizer.zero_grad()
        self._compute_gradient(step)
        *requests, refuses_graphs = step.requests
        if not step.share.count:
            return StepResult(step.terms, step.grad_norm, step.skipped, requests)
        self._review_graphs(refuses_graphs)
        data_wait = self._times.end_step()

        if not (skipped := step.skipped):
            # One multiplication both clips the gradient and undoes fp16's loss scale.
            clip = self.settings.clip
            factor = (clip / step.grad_norm if 0 < clip < step.grad_norm else 1) / step.loss_scale
            if factor != 1:
                torch._foreach_mul_([pieces.local(each.grad) for each in self._parameters], factor)
            self._update(lr)
        if self._scale:
            self._scale.update(step)
            if step.has_overflowed:
                skipped = f"{skipped}, so the loss scale is now {self._scale.value:g}"
        self.replica.step = None
        terms = dict(step.terms)
        metrics = {name: terms.pop(name) for name in step.names if name in step.only_logged}
        return StepResult(
            terms, step.grad_norm, skipped, requests, data_wait, step.also_read, metrics, step.fingerprint
        )

    def _compute_gradient(self, step: Step) -> None:
        graphs = self._graphs
        self.replica.reducer = graphs or self._reducer
        step.before_passes = partial(self._begin, step)
        step.meanwhile = step.meanwhile and partial(self._times.load, step.meanwhile)
        step.requests.append(False)  # To give up the graphs.
        for batch in step:
            factor = step.loss_scale * bool(step.draws)  # A filler counts for nothing.
            with self._times.computing.running(), self.world.pulse.watched():
                if graphs:
                    terms = graphs.take_pass(batch, factor, again=lambda: step.begin_pass(step.index))
                    step.report(terms if step.draws else terms * 0)
                    step.requests[-1] = bool(graphs.graphed.refusal)
                else:
                    with self._autocast():
                        loss, terms = self.loss.of_micro_batch(batch, step)
                    step.backward_part(loss * factor, terms if step.draws else terms * 0)

    def _begin(self, step: Step) -> None:
        """The counts of all ranks come first, so that each micro-batch can be divided by them at once."""
        self._step = step
        self.loss.begin(step, self._times.sum_beside(self.loss.counts(step.share)), self._autocast())
        step.names, step.only_logged = self.loss.names, self.objective.metrics
        step.loss_scale, step.read_along = self._scale.value if self._scale else 1.0, self._times.of_all_ranks

    def _autocast(self) -> torch.autocast:
        return autocast(self.world.device, self.settings.precision)

    def _update(self, lr: float) -> None:
        self.updater.update(lr)

    def _review_graphs(self, are_refused: bool) -> None:
        """All ranks give them up together, so that all sum their gradients in one way."""
        if self._graphs and are_refused:
            reason = next(filter(None, self.world.gather(self._graphs.graphed.refusal)))
            log.info("going on without CUDA graphs: %s", reason)
            self._graphs = self.replica.reducer = None
            gc.collect()  # Their memory is needed for the buckets.
        elif self._graphs:
            self._graphs.is_warm = True

    @property
    def micro_batch(self) -> int:
        """The index of the latest one that this rank has begun."""
        return self._step.index

    def passes(self, share: Share) -> Iterator[tuple[int, dict[str, float]]]:
        """Computes this rank's micro-batches of the next step, and changes nothing. Call it on all ranks.

        Yields each one's index and its part of each term, while the parameters hold its part of the gradient.
        With sharded weights, every rank computes and yields them all.
        """
        self._begin(step := Step(self.replica, share, self._steps_taken + 1))
        for index, part in sorted(self._to_inspect(share).items()):
            if not part.draws:
                continue
            self.model.zero_grad()
            with self._lone_pass():
                with self._autocast():
                    loss, terms = self.loss.of_micro_batch(step.begin_pass(index, part), step)
                (loss * step.loss_scale).backward()
            for each in self._parameters:
                each.grad = torch.zeros_like(each) if each.grad is None else each.grad / step.loss_scale
            named = zip(step.names, terms.tolist(), strict=True)
            yield index, {name: term for name, term in named if name not in step.only_logged}
            step.undo_passes()

    def _to_inspect(self, share: Share) -> dict[int, MicroBatch]:
        return share.micro_batches

    def _lone_pass(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the model has the weights to score and to save, which may be an average."""
        with self.updater.evaluating(), self.average.applied():
            yield

    def changing_weights(self) -> AbstractContextManager[None]:
        """Around reading or changing the model's state within `evaluating`. Every rank enters this."""
        return nullcontext()

    def whole_on_main(self) -> AbstractContextManager[None]:
        """Inside, rank 0's model has plain tensors to save. Every rank enters this."""
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values. The optimizer's settings are left out, so that a fork can change them."""
        return self.base.left_out(self.replica.state_dict()) | {
            "steps_taken": self._steps_taken,
            "loss_scale": asdict(self._scale) if self._scale else None,
            "average": self.average.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any], may_lack: Collection[str] = ()) -> None:
        """Every rank calls this, with a whole state or with the outline of `checkpoints.newest`.

        `may_lack` names the further state that is to start afresh.
        """
        self.replica.load_state_dict({**state, "model": self.base.filled_in(self.model, state)}, may_lack)
        self._steps_taken = state["steps_taken"]
        if self._scale and state["loss_scale"]:
            self._scale = _LossScale(**state["loss_scale"])
        self.average.load_state_dict(state["average"])
