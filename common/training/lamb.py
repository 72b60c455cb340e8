"""LAMB (You et al., 2020): Adam's step, scaled for each tensor to the size of its weights."""

from collections.abc import Callable
from typing import Any

import torch

from common.training.pieces import local, norms


class Lamb(torch.optim.Optimizer):
    """A group with `"adapt": False`, as for biases and norms, takes AdamW's plain step."""

    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0, "adapt": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        if closure:
            raise ValueError("LAMB takes no closure")
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state, (first, second) = self.state[parameter], group["betas"]
        if not state:
            state.update(count=0, mean=torch.zeros_like(parameter), variance=torch.zeros_like(parameter))
        state["count"] += 1
        mean = state["mean"].lerp_(parameter.grad, 1 - first) / (1 - first ** state["count"])
        variance = state["variance"].lerp_(parameter.grad.square(), 1 - second) / (
            1 - second ** state["count"]
        )
        update = (mean / (variance.sqrt() + group["eps"])).add_(parameter, alpha=group["weight_decay"])
        if group["adapt"]:
            weight_norm, update_norm = norms([parameter, update])
            # Weights that start at zero must be able to leave it. An `if` here would wait for the GPU.
            local(update).mul_(
                torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1)
            )
        parameter.sub_(update, alpha=group["lr"])
