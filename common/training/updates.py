"""What follows the gradient: the optimizer's update, and an average of the weights over steps."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn

from common.core.pieces import local
from common.core.state import read_like
from common.settings import Settings

log = logging.getLogger(__name__)


class Updater:
    """Drives any torch optimizer, and keeps the ratios between its groups' learning rates as they were."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, groups = cast(Any, optimizer), optimizer.param_groups
        # An optimizer that chooses its own rate may have none.
        self._own_rates = [None if group.get("lr") is None else float(group["lr"]) for group in groups]
        rates = [rate for rate in self._own_rates if rate is not None]
        usual = optimizer.defaults.get("lr")
        self.peak_lr: float = float(usual) if usual and usual in rates else max(rates, default=0.0)
        """The rate that `update` and the log speak of: the optimizer's own, or else the largest group's."""

        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._has_modes = all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))
        if self._has_modes:
            self._optimizer.train()

    def update(self, lr: float) -> None:
        for group, own in zip(self._optimizer.param_groups, self._own_rates, strict=False):
            if own is not None:
                group["lr"] = lr if own == self.peak_lr else lr * own / self.peak_lr
        self._optimizer.step()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A schedule-free optimizer trains at one point, and its `eval()` moves the weights to another."""
        if not self._has_modes:
            yield
            return
        # The way back rounds, so without a copy, when we validate would change the run.
        weights = [local(parameter).detach().clone() for parameter in self._parameters]
        self._optimizer.eval()
        try:
            yield
        finally:
            self._optimizer.train()
            with torch.no_grad():
                torch._foreach_copy_(list(map(local, self._parameters)), weights)


def snapshot_steps(total: int, last: int | None, every: int) -> range:
    """Those that --average-last takes, counted from the end so that the last step is among them."""
    return range(total, 0, -every)[: last or 0]


class WeightAverage:
    """An exponential one with `ema`, the mean of the last snapshots with `average_last`, and else none.

    It depends on the weights and the step alone, so all ranks hold the same bits without communicating.
    """

    def __init__(self, model: nn.Module, settings: Settings, constant: Collection[str] = ()) -> None:
        self._settings = settings
        # Running statistics belong to the weights that they were measured with, so they are averaged too.
        stored = model.state_dict(keep_vars=True).items()
        once_each = {
            tensor: name for name, tensor in stored if tensor.is_floating_point() and name not in constant
        }
        self._weights = {name: tensor for tensor, name in once_each.items()}
        self._average: dict[str, torch.Tensor] = {}
        self._snapshots = 0

    @torch.no_grad()
    def update(self, step: int, total: int) -> None:
        ema, last, every = self._settings.ema, self._settings.average_last, self._settings.average_every
        if step not in snapshot_steps(total, total if ema else last, every):
            return
        self._snapshots += 1
        if not self._average:
            self._average = {name: tensor.detach().clone() for name, tensor in self._weights.items()}
            return
        # A young exponential average forgets faster, or it would hold the initial weights for long.
        weight = max(1 - ema, 9 / (9 + self._snapshots)) if ema else 1 / self._snapshots
        averages, weights = (list(map(local, each.values())) for each in (self._average, self._weights))
        torch._foreach_lerp_(averages, weights, weight)

    def announce(self, done: int, total: int) -> None:
        """Says at the start where the mean will have fewer snapshots than --average-last asks for."""
        last, every = self._settings.average_last, self._settings.average_every
        if not last:
            return
        steps = snapshot_steps(total, last, every)
        if (coming := self._snapshots + sum(step > done for step in steps)) < last:
            cause = (
                "the run is too short for more" if len(steps) < last else "the others came before the fork"
            )
            log.warning("--average-last %d will have only %d snapshots: %s", last, coming, cause)
        if self._settings.patience:
            log.warning(
                "--average-last takes its snapshots from step %d on, and --patience may end the run before."
                " --ema has an average at any step.",
                steps[-1],
            )

    def report_early_end(self) -> None:
        if (last := self._settings.average_last) and self._snapshots < last:
            outcome = f"the mean of {self._snapshots}" if self._snapshots > 1 else "no average"
            log.warning(
                "--patience came before --average-last had its %d snapshots, so final/ is %s", last, outcome
            )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self._average.items():
            held = self._weights[name].detach().clone()
            self._weights[name].copy_(average)
            average.copy_(held)

    def state_dict(self) -> dict[str, Any] | None:
        return {"weights": self._average, "snapshots": self._snapshots} if self._average else None

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self._snapshots = state["snapshots"] if state else 0
        # A weight that a fork's parent has kept constant is its own average.
        self._average = {
            name: read_like(state["weights"][name], tensor).to(tensor.device, copy=not tensor.ndim)
            if name in state["weights"]
            else tensor.detach().clone()
            for name, tensor in self._weights.items()
            if state
        }
