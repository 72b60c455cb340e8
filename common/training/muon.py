"""Muon (Jordan et al., 2024) for a model's hidden matrices, with AdamW for the rest.

torch's own Muon computes in bf16 even on a CPU that only emulates it, and refuses convolutions.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from common.training.pieces import is_sharded, local, own_part, whole

_MOMENTUM, _ITERATIONS = 0.95, 5
_COEFFICIENTS = 3.4445, -4.7750, 2.0315


class Muon(torch.optim.AdamW):
    """Groups with `"muon": True` take orthogonalised steps, and the others AdamW's.

    A step is scaled to the size of a typical one of AdamW's (Liu et al., 2025), so one learning rate and
    one weight decay serve both.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        if closure:
            raise ValueError("Muon takes no closure")
        groups = self.param_groups
        for group in groups:
            if group.get("muon"):
                self._orthogonalised_step(group)
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _orthogonalised_step(self, group: dict[str, Any]) -> None:
        # A Transformer has few shapes, and one batched product is much faster than many small ones.
        batches: dict[object, list[Tensor]] = defaultdict(list)
        for place, parameter in enumerate(group["params"]):
            if parameter.grad is not None:
                # Sharded matrices go one by one, since memory may not hold all of a shape.
                batches[place if is_sharded(parameter) else parameter.shape].append(parameter)
        for parameters in batches.values():
            # A convolution counts as a matrix with one row for each output channel.
            directions = orthogonalised(
                torch.stack([whole(self._nesterov(p)).flatten(1) for p in parameters])
            )
            size = group["lr"] * 0.2 * max(directions.shape[1:]) ** 0.5
            for parameter, direction in zip(parameters, directions, strict=True):
                rows = local(parameter).mul_(1 - group["lr"] * group["weight_decay"])
                rows.sub_(own_part(direction.reshape(parameter.shape), parameter), alpha=size)

    def _nesterov(self, parameter: Any) -> Tensor:
        state = self.state[parameter]
        if "momentum" not in state:
            # AdamW's loading expects a step count in every parameter's state.
            state.update(momentum=torch.zeros_like(parameter), step=torch.zeros(()))
        return parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 1 - _MOMENTUM), _MOMENTUM)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Brings the singular values of each matrix near 1 by Newton-Schulz iterations, with no SVD."""
    has_bf16 = matrices.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    values = matrices.to(torch.bfloat16 if has_bf16 else torch.float32)
    # The Gram matrix of the shorter side is the cheaper one.
    if is_tall := values.shape[1] > values.shape[2]:
        values = values.mT
    values = values / values.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = values @ values.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        values = torch.baddbmm(values, polynomial, values, beta=linear)
    return values.mT if is_tall else values
