"""The output layer and its cross-entropy in one, a few tokens at a time.

The plain way writes tokens x vocabulary floats about ten times over. Here a chunk of logits turns into
its own gradient while it is still in the cache, and none is kept for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

_CHUNK_FLOATS = {"cpu": 2**20, "cuda": 2**27}


def chunk_rows(weight: Tensor) -> int:
    """How many tokens' logits to hold. With fewer than the width, the time would go on moving the weight."""
    return max(weight.shape[1], _CHUNK_FLOATS[weight.device.type] // len(weight))


def fused_cross_entropy(
    states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float = 0.0
) -> Tensor:
    """`cross_entropy(states @ weight.T + bias, labels, "sum", smoothing)`. The bias is a constant.

    Negative labels are left out.
    """
    if torch.compiler.is_compiling():  # The compiler fuses by itself, and would unroll the loop.
        logits = torch.nn.functional.linear(states, weight, None if bias is None else bias[0]).float()
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    # A state of zeros gives the weight no gradient, and through this product gets none.
    return _Fused.apply(states * (labels >= 0)[:, None], weight, bias, labels, smoothing)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float
    ) -> Tensor:
        words, device, rows = len(weight), states.device.type, chunk_rows(weight)
        full = torch.promote_types(weight.dtype, torch.float32)
        # Autocast would cast the weight anew for each chunk.
        factor = weight.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else weight
        loss, to_states = weight.new_zeros((), dtype=full), torch.empty_like(states)
        to_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for some, wanted, gradient in zip(
            *(whole.split(rows) for whole in (states, labels[:, None], to_states)), strict=True
        ):
            logits = some @ factor.T if bias is None else torch.addmm(bias, some, factor.T)
            logs = logits.log_softmax(1, dtype=full)
            is_real, wanted = wanted >= 0, wanted.clamp(min=0)
            right = logs.gather(1, wanted)
            if smoothing:
                right = (1 - smoothing) * right + smoothing / words * logs.sum(1, keepdim=True)
            loss -= (right * is_real).sum()
            # The gradient of the logits: the predicted probabilities less the wanted ones.
            errors = logs.exp_().sub_(smoothing / words) if smoothing else logs.exp_()
            errors = errors.scatter_(1, wanted, errors.gather(1, wanted) - (1 - smoothing)).to(factor.dtype)
            gradient.copy_(errors @ factor)
            if to_weight is not None and factor is weight:
                to_weight.addmm_(errors.T, some)
            elif to_weight is not None:  # Autocast passes over operations in place.
                to_weight += errors.T @ some
        ctx.save_for_backward(to_states, to_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        to_states, to_weight = ctx.saved_tensors
        return to_states * factor, None if to_weight is None else to_weight * factor, None, None, None
