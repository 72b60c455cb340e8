"""One optimiser step, with the same gradient however it is spread over ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from common.data import Share, seed_generators
from common.data.machine import to_device
from common.runtime.errors import RunFailed
from common.settings import Settings
from common.training.averaging import WeightAverage
from common.training.hardware import autocast
from common.training.loss_scale import LossScale
from common.training.ordered_sum import OrderedSum
from common.training.running_stats import RunningStats
from common.training.stopwatch import Stopwatch
from common.training.task import Objective
from common.world import World

MAX_BAD_STEPS = 5


@dataclass(frozen=True)
class StepResult:
    terms: dict[str, float]
    grad_norm: float
    skipped: str | None
    """Why the weights were left alone."""
    requests: list[bool]
    """For each request given, whether any rank made it."""
    data_wait: float = field(default=0.0, compare=False)
    """The seconds for which this rank's device stood idle while the next step was loaded."""
    rank_seconds: Sequence[float] = field(default=(), compare=False)
    """With several ranks, how long each took to load and compute its part of the step before this one."""

    @property
    def loss(self) -> float:
        return sum(self.terms.values())


class _Sums(nn.Module):
    """Puts the recipe's loss inside DDP's forward pass, so that the recipe sees only its own model."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Any) -> Tensor:
        sums = self.objective.sums(self.model, batch)
        if sums.keys() != self.objective.counts.keys():
            raise ValueError(f"the objective has sums {list(sums)}, but counts {list(self.objective.counts)}")
        return torch.stack([sums[name].float() for name in self.objective.counts])


class Stepper:
    """Takes steps. The model must already be on the world's device."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        objective: Objective,
        settings: Settings,
        world: World,
    ) -> None:
        self.model, self.optimizer, self.objective = model, optimizer, objective
        self.settings, self.world = settings, world
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._stats = RunningStats(model, world.device)
        self._scale = LossScale() if settings.precision == "fp16" else None
        self._bad_steps: list[list[int]] = []
        self._ordered_sum: OrderedSum | None = None
        self._computing, self._loading = Stopwatch(world.device), Stopwatch(world.device)
        self._own_seconds = self._data_wait = 0.0
        self._rank_seconds = torch.zeros(0)
        for tensor in model.state_dict().values():
            agreed = tensor.contiguous()
            world.broadcast(agreed)
            tensor.copy_(agreed)
        self.average = WeightAverage(model, settings)
        self._sums = _Sums(model, objective)
        if settings.compile:
            self._sums.compile(dynamic=None if objective.steady_shapes else True)
        self._wrapped = self._sums if settings.exact else world.wrap(self._sums)

    def step(
        self,
        share: Share,
        lr: float,
        requests: Sequence[bool] = (),
        load_next: Callable[[], object] | None = None,
    ) -> StepResult:
        """Every rank calls this with its share of one step.

        `requests`, such as to stop, travel with the loss, so that all ranks act on them at one step.
        `load_next` is called once the step's work is queued, so that it runs while the GPU computes.
        """
        self.optimizer.zero_grad()
        stats_before = self._stats.read()
        reports = self._backward(share, stats_before)
        for parameter in self._parameters:
            # Engines disagree on whether an unused parameter has a gradient, so here it always has.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients)

        # An exact run keeps each micro-batch in a row of its own, to add them up in a fixed order.
        names = list(self.objective.counts)
        widths = [len(requests), len(names), len(stats_before)]
        table = stats_before.new_zeros(share.count if self.settings.exact else 1, sum(widths))
        table[0, : len(requests)] = torch.tensor(requests).to(table.device, non_blocking=True)
        for index, report in reports.items():
            table[index % len(table), len(requests) :] += report
        votes, terms, stats = self.world.sum(table).sum(dim=0).split(widths)
        outcome = torch.cat([norm[None], terms, votes, self._rank_seconds])
        if load_next:
            self._loading.start()
            load_next()
            self._loading.stop()
        # The step's one wait for the GPU.
        read = iter(outcome.tolist())
        scaled_norm = next(read)
        losses = {name: next(read) for name in names}
        requested = [next(read) > 0 for _ in requests]
        rank_seconds = list(read)
        # This step's data was loaded during the one before.
        self._own_seconds = self._data_wait + self._computing.take_seconds()
        self._data_wait = self._loading.take_seconds()

        scale = self._scale.value if self._scale else 1.0
        grad_norm = scaled_norm / scale
        skipped = self._reason_to_skip(share, reports, sum(losses.values()), grad_norm)
        self._stats.write(stats_before if skipped else stats)
        if not skipped:
            clip = self.settings.clip
            factor = (clip / grad_norm if 0 < clip < grad_norm else 1) / scale
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
        return StepResult(losses, grad_norm, skipped, requested, self._data_wait, rank_seconds)

    def _backward(self, share: Share, stats_before: Tensor) -> dict[int, Tensor]:
        """Leaves the whole step's gradient on every rank. Returns each micro-batch's terms and statistics."""
        world, mine = self.world, share.micro_batches
        counts = [
            sum(float(count(part.batch)) for part in mine.values())
            for count in self.objective.counts.values()
        ]
        # The ranks' times ride along, each in a place of its own, which saves a collective.
        times = [0.0] * world.size if world.size > 1 else []
        if times:
            times[world.rank] = self._own_seconds
        summed = world.sum(
            torch.tensor(counts + times, dtype=torch.float64).to(world.device, non_blocking=True)
        )
        totals, self._rank_seconds = summed.split([len(counts), len(times)])
        totals = totals.masked_fill(totals == 0, 1)
        scale = self._scale.value if self._scale else 1.0
        reports = {}

        def compute(
            index: int, module: nn.Module, factor: float, around_backward: AbstractContextManager[None]
        ) -> None:
            draws, batch, noise_seed = mine[index]
            if times:
                self._computing.start()
            self._stats.write(stats_before)
            seed_generators(noise_seed, world.device)
            with autocast(world.device, self.settings.precision):
                terms = module(to_device(share.on_device.get(index, batch), world.device)) / totals
            loss = terms.sum() * factor
            if times:
                self._computing.stop_after_backward(loss)
            with world.pulse.watched(), around_backward:
                loss.backward()
            reports[index] = torch.cat([terms.detach(), self._stats.read() * (len(draws) / len(share.step))])

        # DDP would wait for ever on a rank without a micro-batch, so such a step goes round it too.
        if self.settings.exact or share.count < world.size:
            ordered_sum = self._ordered_sum = self._ordered_sum or OrderedSum(self._parameters, world)
            for first in range(0, share.count, world.size):
                if first + world.rank in mine:
                    compute(first + world.rank, self._sums, scale, ordered_sum.overlapping())
                ordered_sum.add_round(min(world.size, share.count - first))
            ordered_sum.finish()
        else:
            for index in mine:
                with world.gradient_pass(self._wrapped, last := index == max(mine)):
                    sending = world.pulse.meeting() if last else nullcontext()
                    # The engine averages, and we want the sum.
                    compute(index, self._wrapped, scale * world.size, sending)
        return reports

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

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values. The optimiser's settings are left out, so that a fork can change them."""
        return {
            "model": self.model.state_dict(),
            "optimizer": {str(index): state for index, state in self.optimizer.state_dict()["state"].items()},
            "loss_scale": asdict(self._scale) if self._scale else None,
            "bad_steps": self._bad_steps,
            "average": self.average.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        moments = {int(index): values for index, values in state["optimizer"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        # Checkpoints hold contiguous tensors, but fused kernels need a moment laid out like its parameter.
        for parameter, values in self.optimizer.state.items():
            for name, value in values.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    values[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        if self._scale and state["loss_scale"]:
            self._scale = LossScale(**state["loss_scale"])
        self._bad_steps = list(state["bad_steps"])
        self.average.load_state_dict(state.get("average"))


def _listed(rows: list[int], most: int = 64) -> str:
    return ", ".join(map(str, rows[:most])) + (f" and {len(rows) - most} more" if len(rows) > most else "")
