"""Optimisers, and the learning rate as a function of the step."""

import math

import torch
from torch import nn

from common.settings import Settings


def make_optimizer(model: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    # Biases and most norms' scales are vectors. A LayerNorm over several dimensions is not.
    in_norms = {
        p for module in model.modules() if isinstance(module, nn.LayerNorm) for p in module.parameters()
    }
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            spare = parameter.ndim < 2 or parameter in in_norms or name.rpartition(".")[2] == "bias"
            (spared if spare and not settings.decay_norms else decayed).append(parameter)
    groups = [
        {"params": decayed, "weight_decay": settings.weight_decay},
        {"params": spared, "weight_decay": 0.0},
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, settings.lr, settings.momentum, fused=True)
    return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)


def learning_rate(settings: Settings, step: int, total: int) -> float:
    """For a step from 1 to `total`. Neither the first nor the last step is wasted on a rate of 0."""
    warmup = settings.warmup_steps or round((settings.warmup or 0) * total)
    if step <= warmup:
        return settings.lr * step / warmup
    decayed = (step - 1 - warmup) / (total - warmup)
    match settings.schedule:
        case "linear":
            factor = 1 - decayed
        case "cosine":
            factor = (1 + math.cos(math.pi * decayed)) / 2
        case "step":
            drops = sum(step > round(milestone * total) for milestone in settings.milestones)
            factor = settings.milestone_factor**drops
        case "inverse-sqrt":
            factor = math.sqrt(max(warmup, 1) / step)
        case "constant":
            factor = 1
    return settings.lr * factor
