"""One optimizer step, with the same gradient however it is spread over ranks."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from common.data import Share, seed_generators
from common.data.machine import to_device
from common.runtime.errors import InputError, RunFailed
from common.settings import Settings
from common.training.averaging import WeightAverage
from common.training.gradient_sums import SumByEngine, SumInOrder
from common.training.hardware import autocast
from common.training.loss_scale import LossScale
from common.training.losses import MeanOfSums, WholeStepLoss
from common.training.running_stats import RunningStats
from common.training.seeds import seed_alike
from common.training.stopwatch import RankTimes
from common.training.storable import from_storable, to_storable
from common.training.task import Objective, Stateful, WholeStepObjective
from common.training.updater import Updater
from common.world import World

log = logging.getLogger(__name__)

MAX_BAD_STEPS = 5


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

    @property
    def loss(self) -> float:
        return sum(self.terms.values())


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
        self.model, self.optimizer, self.objective = model, optimizer, objective
        self.settings, self.world = settings, world
        self._extras, self._steps_taken = dict(state or {}), 0
        for module in (model, *self._extras.values()):
            if isinstance(module, nn.Module):
                _copy_from_rank_0(module, world)
        self.updater = Updater(optimizer, model)
        self.average = WeightAverage(model, settings)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._stats, self._times = RunningStats(model, world.device), RankTimes(world)
        self._scale = LossScale() if settings.precision == "fp16" else None
        self._bad_steps: list[list[int]] = []
        self._recomputes = settings.fine_tuning().activation_checkpointing

        self._loss: MeanOfSums | WholeStepLoss
        if isinstance(objective, WholeStepObjective):
            if settings.compile:
                raise InputError("a whole-step loss refuses --compile, whose two passes may draw other masks")
            self._loss = WholeStepLoss(model, objective, world, settings.seed)
        else:
            self._loss = MeanOfSums(model, objective)
            if settings.compile:
                self._loss.module.compile(dynamic=None if objective.steady_shapes else True)
        self._in_order = SumInOrder(self._loss.module, self._parameters, world)
        self._by_engine = None if settings.exact else SumByEngine(self._loss.module, world)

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
        self._steps_taken += 1
        self.optimizer.zero_grad()
        for parameter in self._parameters:  # The optimizer need not have them all.
            parameter.grad = None
        stats_before = self._stats.read()
        reports = self._backward(share, stats_before)
        gradients = [_gradient_of(parameter) for parameter in self._parameters]
        norm = nn.utils.get_total_norm(gradients)
        votes, terms, stats = self._add_up(reports, requests, share.count, len(stats_before))

        # Everything that the host needs goes into one tensor, so that a step waits for the GPU only once.
        outcome = torch.cat([norm[None], terms, votes, self._times.of_all_ranks])
        if load_next:
            self._times.load(load_next)
        read = iter(outcome.tolist())
        scale = self._scale.value if self._scale else 1.0
        grad_norm = next(read) / scale
        losses = {name: next(read) for name in self._loss.names}
        metrics = {name: losses.pop(name) for name in self._loss.names if name in self.objective.metrics}
        requested, rank_seconds = [next(read) > 0 for _ in requests], list(read)
        data_wait = self._times.end_step()

        skipped = self._reason_to_skip(share, reports, sum(losses.values()), grad_norm)
        self._stats.write(stats_before if skipped else stats)
        if not skipped:
            # One multiplication both clips the gradient and undoes fp16's loss scale.
            clip = self.settings.clip
            factor = (clip / grad_norm if 0 < clip < grad_norm else 1) / scale
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            seed_alike(self.settings.seed, self._steps_taken, "update", self.world.device)
            self.updater.update(lr)
        return StepResult(losses, grad_norm, skipped, requested, data_wait, rank_seconds, metrics)

    def _backward(self, share: Share, stats_before: Tensor) -> dict[int, Tensor]:
        """Leaves the whole step's gradient on every rank. Returns each micro-batch's terms and statistics."""
        world, reports = self.world, {}
        scale = self._scale.value if self._scale else 1.0

        def forward(index: int, function: Callable[[Any], Any]) -> Any:
            # Every micro-batch starts from the same statistics and its own seed, whichever rank computes it.
            _, batch, noise_seed = share.micro_batches[index]
            self._stats.write(stats_before)
            seed_generators(noise_seed, world.device)
            with world.pulse.watched(), autocast(world.device, self.settings.precision):
                return function(to_device(share.on_device.get(index, batch), world.device))

        def backward(
            index: int, module: nn.Module, factor: float, around: AbstractContextManager[None]
        ) -> None:
            self._times.start_pass()
            loss, terms = forward(index, partial(self._loss.of_micro_batch, module, index))
            # Recomputing a block would update its BatchNorms a second time.
            stats = self._stats.read() if self._recomputes else None
            loss = self._times.stop_after_backward(loss * (scale * factor))
            with world.pulse.watched(), around:
                loss.backward()
            weight = len(share.micro_batches[index].draws) / len(share.step)
            reports[index] = torch.cat(
                [terms.detach(), (self._stats.read() if stats is None else stats) * weight]
            )

        # The counts of all ranks come first, so that each micro-batch can be divided by them at once.
        totals = self._times.sum_beside(self._loss.counts(share))
        self._loss.begin(share, self._steps_taken, totals, forward)
        # DDP would wait for ever on a rank without a micro-batch, so such a step goes round it.
        way = self._by_engine if self._by_engine and share.count >= world.size else self._in_order
        way.run(share, backward)
        return reports

    def _add_up(
        self, reports: Mapping[int, Tensor], requests: Sequence[bool], count: int, stats_size: int
    ) -> tuple[Tensor, ...]:
        """The requests, the terms and BatchNorm's statistics over all ranks, in one collective."""
        widths = [len(requests), len(self._loss.names), stats_size]
        # An exact run keeps each micro-batch in a row of its own, to add them up in a fixed order.
        rows = count if self.settings.exact else 1
        table = torch.zeros(rows, sum(widths), dtype=torch.float64, device=self.world.device)
        table[0, : len(requests)] = torch.tensor(requests).to(table.device, non_blocking=True)
        for index, report in reports.items():
            table[index % rows, len(requests) :] += report
        return self.world.sum(table).sum(dim=0).split(widths)

    def _reason_to_skip(
        self, share: Share, reports: Mapping[int, Tensor], loss: float, norm: float
    ) -> str | None:
        """Every rank has the same loss and gradient by now, so every rank decides alike."""
        if math.isfinite(loss) and math.isfinite(norm):
            self._bad_steps.clear()
            if self._scale:
                self._scale.after_good_step()
            return None
        if math.isfinite(loss) and self._scale and self._scale.after_overflow():
            return f"fp16 overflow, so the loss scale is now {self._scale.value:g}"
        mine = [
            share.micro_batches[i].draws.rows for i, report in reports.items() if not report.isfinite().all()
        ]
        if isinstance(self.objective, WholeStepObjective):
            mine = []  # Any row may have spoilt the loss of all.
        suspects = [rows for theirs in self.world.gather(mine) for rows in theirs] or [share.step.rows]
        self._bad_steps.append(sorted(int(row) for rows in suspects for row in rows))
        if len(self._bad_steps) >= MAX_BAD_STEPS:
            raise RunFailed(
                f"{MAX_BAD_STEPS} steps in a row had a non-finite loss or gradient. Try a lower --lr, or"
                " check these training rows (from 0), a step to a line:\n"
                + "\n".join(map(_listed, self._bad_steps))
            )
        cause = "gradient" if math.isfinite(loss) else "loss"
        return f"non-finite {cause} among rows {_listed(self._bad_steps[-1])}"

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the model has the weights to score and to save, which may be an average."""
        with self.updater.evaluating(), self.average.applied():
            yield

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values. The optimizer's settings are left out, so that a fork can change them."""
        return {
            "model": self.model.state_dict(),
            **self.updater.state_dict(),
            "steps_taken": self._steps_taken,
            "loss_scale": asdict(self._scale) if self._scale else None,
            "bad_steps": self._bad_steps,
            "average": self.average.state_dict(),
            "extras": {name: to_storable(extra.state_dict(), name) for name, extra in self._extras.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.updater.load_state_dict(state)
        # Release 0.1 counted the steps only in the loop.
        self._steps_taken = state.get("steps_taken", state.get("progress", {}).get("step", 0))
        if self._scale and state["loss_scale"]:
            self._scale = LossScale(**state["loss_scale"])
        self._bad_steps = list(state["bad_steps"])
        self.average.load_state_dict(state.get("average"))
        for name, extra in self._extras.items():
            if name in state.get("extras", {}):
                extra.load_state_dict(from_storable(state["extras"][name]))
            else:
                log.warning("the checkpoint has no %s, so that starts afresh", name)


def _copy_from_rank_0(module: nn.Module, world: World) -> None:
    for tensor in module.state_dict().values():
        agreed = tensor.contiguous()
        world.broadcast(agreed)
        tensor.copy_(agreed)


def _gradient_of(parameter: nn.Parameter) -> Tensor:
    """DDP and Horovod disagree on whether an unused parameter has a gradient, so here it always has."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _listed(rows: list[int], most: int = 64) -> str:
    return ", ".join(map(str, rows[:most])) + (f" and {len(rows) - most} more" if len(rows) > most else "")
