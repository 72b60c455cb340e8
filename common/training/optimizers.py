"""The built-in optimizers and their parameter groups, and the learning rate as a function of the step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from common.runtime.errors import InputError
from common.settings import Settings
from common.training import anatomy, pieces
from common.training.lamb import Lamb
from common.training.muon import Muon
from common.world import World


def make_optimizer(
    model: nn.Module,
    settings: Settings,
    head: Sequence[str] = (),
    blocks: Sequence[nn.Module] | None = None,
    world: World | None = None,
) -> torch.optim.Optimizer:
    """The optimizer that the settings describe. `head` and `blocks` are as in `Task`.

    Given the `world`, its ranks share Muon's work, so all of them must take every step.
    """
    groups = parameter_groups(model, settings, head, blocks)
    # The fused kernels round a tensor's last values otherwise than the rest, and shards move those.
    is_sharded = any(map(pieces.is_sharded, model.parameters()))
    kernels: Any = {"foreach" if is_sharded and settings.exact else "fused": True}
    match settings.optimizer:
        case "sgd":  # Its fused kernel takes no shards at all.
            kernels = {"foreach": True} if is_sharded else kernels
            return torch.optim.SGD(groups, settings.lr, settings.momentum, **kernels)
        case "muon":
            own: Any = {"momentum": settings.momentum, "world": world}
            return Muon(groups, settings.lr, settings.betas, settings.eps, **own, **kernels)
        case "lamb":
            return Lamb(groups, settings.lr, settings.betas, settings.eps)
    return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, **kernels)


def parameter_groups(
    model: nn.Module, settings: Settings, head: Sequence[str] = (), blocks: Sequence[nn.Module] | None = None
) -> list[dict[str, Any]]:
    """The trained parameters by weight decay and learning rate. Any optimizer can take these groups."""
    rates = _rates(model, settings, head, blocks)
    # Biases and most norms' scales are vectors. A LayerNorm over several dimensions is not.
    in_norms = {
        p for module in model.modules() if isinstance(module, nn.LayerNorm) for p in module.parameters()
    }
    for_muon = anatomy.hidden_matrices(model) if settings.optimizer == "muon" else set()
    members: dict[tuple[bool, float, bool], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_norm_or_bias = parameter.ndim < 2 or parameter in in_norms or name.rpartition(".")[2] == "bias"
            is_spared = is_norm_or_bias and not settings.decay_norms
            is_hidden = parameter in for_muon and not anatomy.matches(name, head)
            members[is_spared, rates[parameter], is_hidden].append(parameter)

    groups = []
    # The decayed ones first: release 0.1's checkpoints know a parameter by its place in that order.
    for (is_spared, lr, is_hidden), parameters in sorted(members.items(), key=lambda item: item[0]):
        group = {"params": parameters, "lr": lr, "weight_decay": 0.0 if is_spared else settings.weight_decay}
        own = {"muon": {"muon": is_hidden}, "lamb": {"adapt": not is_spared}}
        groups.append(group | own.get(settings.optimizer, {}))
    return groups


def _rates(
    model: nn.Module, settings: Settings, head: Sequence[str], blocks: Sequence[nn.Module] | None
) -> dict[nn.Parameter, float]:
    wanted, rates = settings.fine_tuning(), dict.fromkeys(model.parameters(), settings.lr)
    in_head = [parameter for name, parameter in model.named_parameters() if anatomy.matches(name, head)]
    if wanted.layer_decay:
        blocks = anatomy.find_blocks(model) if blocks is None else blocks
        anatomy.require_blocks(blocks, "--layer-decay")
        for parameter, depth in anatomy.depths_below_top(model, blocks).items():
            rates[parameter] = settings.lr * wanted.layer_decay**depth
    if wanted.head_lr is not None and not in_head:
        raise InputError("--head-lr needs a model with a head of its own. See Task.head.")
    return rates | dict.fromkeys(in_head, settings.lr if wanted.head_lr is None else wanted.head_lr)


def learning_rate(settings: Settings, step: int, total: int, peak: float | None = None) -> float:
    """For a step from 1 to `total`, under the settings' schedule. `peak` defaults to their `lr`.

    Neither the first nor the last step is wasted on a rate of 0.
    """
    peak = settings.lr if peak is None else peak
    warmup = settings.warmup_steps or round((settings.warmup or 0) * total)
    if step <= warmup:
        return peak * step / warmup
    decayed = (step - 1 - warmup) / (total - warmup)
    match settings.schedule:
        case "linear":
            factor = 1 - decayed
        case "trapezoid":
            factor = min(1, 2 * (1 - decayed))
        case "cosine":
            factor = (1 + math.cos(math.pi * decayed)) / 2
        case "step":
            drops = sum(step > round(milestone * total) for milestone in settings.milestones)
            factor = settings.milestone_factor**drops
        case "inverse-sqrt":
            factor = math.sqrt(max(warmup, 1) / step)
        case "constant":
            factor = 1
    return peak * factor
