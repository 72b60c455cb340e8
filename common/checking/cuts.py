"""Checks that a step's loss and gradient don't depend on how it is cut into micro-batches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, count
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from common.checking.tasks import share_of, undone, without_noise
from common.data import Draws, Purpose, ShareLoader, key, seed_generators
from common.data.generators import HeldGenerators
from common.training import Stepper, Task

_ROWS, _SEEDS = 12, 3
_SAMPLED_VALUES = 4096
# A gradient rounds more than a loss, since it jumps where a ReLU's input crosses zero.
_LOSS_ROUNDING, _GRADIENT_ROUNDING = 1e-3, 1e-2

_Result = tuple[dict[str, float], dict[str, Tensor]]
"""The terms of the loss, and a sample of each parameter's gradient."""


def dependence_on_the_cut(stepper: Stepper, task: Task, step: Draws) -> str | None:
    """Computes some rows in one micro-batch and in three, on one process. Says what differs, if anything."""
    rows, least = step[:_ROWS], max(1, min(2, len(step) // 3), task.min_rows)
    # Unequal parts, so that no mean of means comes out right by chance.
    bounds = [0, least, 2 * least] if len(rows) >= 3 * least else [0, least]
    parts = [rows[start:stop] for start, stop in zip(bounds, [*bounds[1:], len(rows)], strict=True)]
    stepper.settings = replace(stepper.settings, precision="fp32")
    whole, cut = (
        [_computed(stepper, task, rows, each, seed) for seed in range(_SEEDS)] for each in ([rows], parts)
    )
    sizes = f"{len(rows)} rows in one micro-batch and in {len(parts)}"
    for name in whole[0][0]:
        one, other = ([torch.tensor([terms[name]]) for terms, _ in results] for results in (whole, cut))
        if _differ(one, other, _LOSS_ROUNDING):
            return (
                f"With {sizes}, the term {name!r} is {_mean(one).item():.5g} and {_mean(other).item():.5g}."
                " The usual cause is a mean where `sums` must give a sum, or a count that does not add up."
                " Otherwise padding reaches the loss, or rows interact, which needs a WholeStepObjective."
            )
    one, other = ([torch.cat(list(grads.values())) for _, grads in results] for results in (whole, cut))
    if not _differ(one, other, _GRADIENT_ROUNDING):
        return None
    name = max(whole[0][1], key=lambda name: float((whole[0][1][name] - cut[0][1][name]).norm()))
    return (
        f"With {sizes}, the loss agrees, but the gradient differs, most of all that of {name}."
        " Look for a hook or a backward pass that scales or clips it for each micro-batch."
    )


def _computed(stepper: Stepper, task: Task, rows: Draws, parts: Sequence[Draws], seed: int) -> _Result:
    """The rows load alike under any `seed`, which changes only what is drawn for a whole micro-batch."""
    seeds, collate = (key(seed, Purpose.NOISE, 0, number) for number in count()), task.collate
    held = HeldGenerators(collate=collate)

    def collate_under_seed(items: list[Any]) -> Any:
        seed_generators(own := next(seeds))
        held.seed(own)
        return (collate or default_collate)(items)

    loader = ShareLoader(task.dataset, collate_under_seed, stepper.settings.seed)
    share = share_of(loader, rows, [part for part in parts if part], stepper.world)
    reseeded = {index: part._replace(noise_seed=next(seeds)) for index, part in share.micro_batches.items()}
    terms: dict[str, float] = {}
    gradients: dict[str, Tensor] = {}
    with undone(stepper), without_noise(stepper.model):
        for _, own_terms in stepper.passes(replace(share, micro_batches=reseeded)):
            _add(terms, own_terms)
            named = stepper.model.named_parameters()
            _add(gradients, {name: _sample(each.grad) for name, each in named if each.grad is not None})
    return terms, gradients


def _sample(gradient: Tensor) -> Tensor:
    """Six whole gradients of a large model might not fit in memory."""
    # An odd stride does not stay in one column of a matrix.
    return gradient.flatten()[:: (gradient.numel() // _SAMPLED_VALUES) | 1].to(
        "cpu", torch.float32, copy=True
    )


def _add(totals: dict[str, Any], more: Mapping[str, Any]) -> None:
    totals.update({name: totals.get(name, 0) + value for name, value in more.items()})


def _mean(values: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(values)).mean(dim=0)


def _differ(one: Sequence[Tensor], other: Sequence[Tensor], rounding: float) -> bool:
    """By more than rounding explains, or the noise that is left, which shows between the seeds."""
    noise = max((first - second).norm() for each in (one, other) for first, second in combinations(each, 2))
    return bool((_mean(one) - _mean(other)).norm() > rounding * _mean(one).norm() + 3 * noise)
