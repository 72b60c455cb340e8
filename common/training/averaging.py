"""An average of the weights over steps, which is what a run then validates and saves."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from common.settings import Settings


class WeightAverage:
    """An exponential one with `ema`, the mean of the last snapshots with `average_last`, and else none.

    It depends on the weights and the step alone, so every rank holds the same bits without a word.
    """

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._settings = settings
        # Running statistics belong to the weights that they were measured with, so they are averaged too.
        stored = model.state_dict(keep_vars=True).items()
        once_each = {tensor: name for name, tensor in stored if tensor.is_floating_point()}
        self._weights = {name: tensor for tensor, name in once_each.items()}
        self._average: dict[str, torch.Tensor] = {}
        self._snapshots = 0

    @torch.no_grad()
    def update(self, step: int, total: int) -> None:
        ema, last, every = self._settings.ema, self._settings.average_last, self._settings.average_every
        # Counted from the end, so that the last step is always among them.
        snapshots_left, offset = divmod(total - step, every)
        if offset or not (ema or snapshots_left < (last or 0)):
            return
        self._snapshots += 1
        if not self._average:
            self._average = {name: tensor.detach().clone() for name, tensor in self._weights.items()}
            return
        # A young exponential average forgets faster, or it would hold the initial weights for long.
        weight = max(1 - ema, 9 / (9 + self._snapshots)) if ema else 1 / self._snapshots
        torch._foreach_lerp_(list(self._average.values()), list(self._weights.values()), weight)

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
        self._average = {
            name: torch.empty_like(tensor).copy_(state["weights"][name])
            for name, tensor in self._weights.items()
            if state
        }
