"""Quicker dropout for a CPU, where torch's own takes a fifth of a small encoder's step.

torch draws a whole random number for each value, one at a time. Here 16 bits decide, and they come in bulk.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from common.text.encoder import TAKE_READY_MASKS

_NAME = "samestep_cpu_dropout"


def use_cpu_dropout(model: Any) -> None:
    """Leaves a model of an unknown kind as it is. A ready mask must then be one to add to the scores."""
    if model.config.model_type not in TAKE_READY_MASKS or getattr(model.config, "is_decoder", False):
        return
    model.set_attn_implementation(_NAME)
    for layer in model.modules():
        if type(layer) is nn.Dropout:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def dropout(values: Tensor, rate: float) -> Tensor:
    if not (dropped := round(rate * 2**16)):
        return values
    # Seeded from torch's generator, which the step seeds and activation checkpointing rewinds.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-values.numel() // 4))
    keeps = bits.view(np.uint16)[: values.numel()] >= dropped
    factors = torch.from_numpy(np.multiply(keeps, 1 / (1 - rate), dtype=np.float32))
    return values * factors.view(values.shape).to(values.dtype)


def _forward(layer: nn.Dropout, values: Tensor) -> Tensor:
    return dropout(values, layer.p) if layer.training else values


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    if not given.get("dropout"):  # Only without dropout has torch a fused kernel for the CPU.
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **given)
    scores = (query * given["scaling"]) @ key.transpose(2, 3)
    weights = dropout((scores if mask is None else scores.add_(mask)).softmax(3), given["dropout"])
    return (weights @ value).transpose(1, 2), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["eager"])
