"""Computes chosen rows of a recipe without training it.

`verify` checks here that a step does not depend on its cut into micro-batches, and `replay` breaks one down.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import combinations, count, product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from common.core import pieces
from common.core.checkpoints import copy_to_cpu
from common.data import Draws, Purpose, Share, ShareLoader, key, seed_generators
from common.data.seeding import HeldGenerators
from common.data.shares import Collate
from common.training import Stepper, Task
from common.training.evaluation import evaluating
from common.training.losses import WholeStepLoss
from common.training.planning import described
from common.world import World

T = TypeVar("T")

_ROWS, _SEEDS = 12, 3
_SAMPLED_VALUES = 4096
# A gradient rounds more than a loss, since it jumps where a ReLU's input crosses zero.
_LOSS_ROUNDING, _GRADIENT_ROUNDING = 1e-3, 1e-2

_Result = tuple[dict[str, float], dict[str, Tensor]]
"""The terms of the loss, and a sample of each parameter's gradient."""


@contextmanager
def undone(stepper: Stepper) -> Iterator[None]:
    """Restores all that a checkpoint would hold, after the block."""
    before = copy_to_cpu(stepper.state_dict())
    yield
    stepper.load_state_dict(before)


@contextmanager
def _without_noise(stepper: Stepper) -> Iterator[None]:
    """Turns off dropout and BatchNorm's use of the batch. What a recipe draws itself stays random."""
    # cuDNN's recurrent layers have no backward pass in evaluation mode.
    with undone(stepper), evaluating(stepper.model), torch.backends.cudnn.flags(enabled=False):
        yield


def dependence_on_the_cut(stepper: Stepper, task: Task, step: Draws) -> str | None:
    """Computes some rows in one micro-batch and in three, on one process. Says what differs, if anything."""
    stepper.settings = replace(stepper.settings, precision="fp32")
    seed, results = stepper.settings.seed, list[_Result]()
    for share in cut_shares(task.dataset, task.collate, None, seed, step, task.min_rows, stepper.world):
        results.append(({}, {}))
        with _without_noise(stepper):
            for _, terms in stepper.passes(share):
                _add(results[-1][0], terms)
                _add(results[-1][1], sampled_gradients(stepper.model))
    advice = (
        "The usual cause is a mean where `sums` must give a sum, or a count that does not add up."
        " Otherwise padding reaches the loss, or rows interact, which needs a WholeStepObjective."
    )
    return explain_cut(results, share, advice)


def cut_shares(
    dataset: Any, collate: Collate | None, transform: Any, seed: int, step: Draws, min_rows: int, world: World
) -> Iterator[Share]:
    """A step's first rows as one micro-batch under each of a few seeds, and then likewise as three."""
    rows, least = step[:_ROWS], max(1, min(2, len(step) // 3), min_rows)
    # Unequal parts, so that no mean of means comes out right by chance.
    bounds = [0, least, 2 * least] if len(rows) >= 3 * least else [0, least]
    parts = [rows[start:stop] for start, stop in zip(bounds, [*bounds[1:], len(rows)], strict=True)]
    held = HeldGenerators(collate=collate)

    def collate_under_seed(items: list[Any]) -> Any:
        seed_generators(own := next(seeds))
        held.seed(own)
        return (collate or default_collate)(items)

    # The rows load alike under any of these seeds, which change only what is drawn for a whole micro-batch.
    for cut, number in product(([rows], [part for part in parts if part]), range(_SEEDS)):
        seeds = map(partial(key, number, Purpose.NOISE, 0), count())
        loader = ShareLoader(dataset, collate_under_seed, seed, transform=transform)
        share = _share_of(loader, rows, cut, world)
        reseeded = {i: part._replace(noise_seed=next(seeds)) for i, part in share.micro_batches.items()}
        yield replace(share, micro_batches=reseeded)


def explain_cut(results: Sequence[_Result], last: Share, advice: str) -> str | None:
    """From the result of each of the `cut_shares`, says what depends on the cut, if anything."""
    whole, cut = results[:_SEEDS], results[_SEEDS:]
    sizes = f"With {len(last.step)} rows in one micro-batch and in {last.count}"
    for name in whole[0][0]:
        one, other = (torch.tensor([terms[name] for terms, _ in each]) for each in (whole, cut))
        if _differ(one, other, _LOSS_ROUNDING):
            return f"{sizes}, the term {name!r} is {one.mean():.5g} and {other.mean():.5g}. {advice}"
    one, other = (torch.stack([torch.cat([*grads.values()]) for _, grads in each]) for each in (whole, cut))
    if not _differ(one, other, _GRADIENT_ROUNDING):
        return None
    name = max(whole[0][1], key=lambda name: float((whole[0][1][name] - cut[0][1][name]).norm()))
    return (
        f"{sizes}, the loss agrees, but the gradient differs, most of all that of {name}."
        " Look for a hook or a backward pass that scales or clips it for each micro-batch."
    )


def _gradients(model: nn.Module) -> dict[str, Tensor]:
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def sampled_gradients(model: nn.Module) -> dict[str, Tensor]:
    """Six whole gradients of a large model might not fit in memory."""
    gradients = {name: each.flatten() for name, each in _gradients(model).items()}
    # An odd stride does not stay in one column of a matrix.
    samples = {name: each[:: (len(each) // _SAMPLED_VALUES) | 1] for name, each in gradients.items()}
    return {name: each.to("cpu", torch.float32, copy=True) for name, each in samples.items()}


def _share_of(loader: ShareLoader, step: Draws, parts: list[Draws], world: World) -> Share:
    """This rank's share of a step that is cut into these parts."""
    (share,) = loader.shares([step], lambda _: parts, world.rank, world.size)
    return share


def _add(totals: dict[str, Any], more: Mapping[str, Any]) -> None:
    totals.update({name: totals.get(name, 0) + value for name, value in more.items()})


def _differ(one: Tensor, other: Tensor, rounding: float) -> bool:
    """Whether the means over the seeds differ by more than rounding and the seeds' spread explain."""
    noise = max((first - second).norm() for each in (one, other) for first, second in combinations(each, 2))
    return bool((one.mean(0) - other.mean(0)).norm() > rounding * one.mean(0).norm() + 3 * noise)


def breakdown(stepper: Stepper, task: Task, share: Share, top: int) -> list[str]:
    """Three tables about the step that is to come next, of `top` lines at most. Call on all ranks."""
    with undone(stepper):
        lines = [*_by_micro_batch_and_layer(stepper, share, top)]
    with _without_noise(stepper):
        return [*lines, *_by_row(stepper, task, share, top)]


def _by_micro_batch_and_layer(stepper: Stepper, share: Share, top: int) -> Iterator[str]:
    world, is_one_loss = stepper.world, isinstance(stepper.loss, WholeStepLoss)
    trained = {name: each for name, each in stepper.model.named_parameters() if each.requires_grad}
    totals, mine = {name: torch.zeros_like(each) for name, each in trained.items()}, []
    # With sharded weights, every rank computes every micro-batch.
    own_sizes = {index: len(part.draws) for index, part in share.micro_batches.items()}
    sizes = {index: size for theirs in world.gather(own_sizes) for index, size in theirs.items()}
    for index, terms in stepper.passes(share):
        gradients = _gradients(stepper.model)
        torch._foreach_add_([totals[name] for name in gradients], list(gradients.values()))
        norms = _norms_by_layer(gradients)
        rows, loss = sizes[index], "" if is_one_loss else sum(terms.values())
        mine.append((index, rows, loss, math.hypot(*norms.values()), _largest_first(norms)[0]))
    parts = sorted({part[0]: part for theirs in world.gather(mine) for part in theirs}.values())
    yield from _table(["micro-batch", "rows", "part of the loss", "gradient norm", "largest in"], parts)

    summed = {name: each if pieces.is_sharded(each) else world.sum(each) for name, each in totals.items()}
    norms, weights = _norms_by_layer(summed), _norms_by_layer(trained)
    layers = [(norms[name], weights[name], name) for name in _largest_first(norms)[:top]]
    yield from _table(["gradient norm", "weight norm", "layer"], layers)


def _by_row(stepper: Stepper, task: Task, share: Share, top: int) -> Iterator[str]:
    """Each row is a micro-batch of its own, so this works for any objective."""
    step, world, loss = share.step, stepper.world, stepper.loss
    loader = ShareLoader(task.dataset, task.collate, stepper.settings.seed)
    singly = _share_of(loader, step, [step[place : place + 1] for place in range(len(step))], world)
    mine = {}
    for place, terms in stepper.passes(singly):
        norm = pieces.norms(list(_gradients(stepper.model).values())).norm()
        # A whole-step loss has no part for each row. How hard it pulls on the row's embedding stands in.
        size = float(loss.pull_on_rows(place)) if isinstance(loss, WholeStepLoss) else sum(terms.values())
        mine[place] = size, float(norm)
    found = {place: pair for theirs in world.gather(mine) for place, pair in theirs.items()}
    worst = _largest_first({place: size for place, (size, _) in found.items()})[:top]
    numbers = step.rows.tolist()
    rows = [(numbers[place], *found[place], " | ".join(described(task, numbers[place]))) for place in worst]
    measure = "pull of the loss" if isinstance(loss, WholeStepLoss) else "part of the loss"
    yield from _table(["row", measure, "gradient norm", "(each row alone, without dropout)"], rows)


def _norms_by_layer(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """A layer is the module that a parameter belongs to."""
    norms = defaultdict(list)
    for name, norm in zip(tensors, pieces.norms([each.float() for each in tensors.values()]), strict=True):
        norms[name.rpartition(".")[0] or name].append(float(norm))
    return {layer: math.hypot(*values) for layer, values in norms.items()}


def _largest_first(sizes: Mapping[T, float]) -> list[T]:
    """NaN counts as the largest."""
    return sorted(sizes, key=lambda name: -math.inf if math.isnan(sizes[name]) else -sizes[name])


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Numbers are aligned right. The last column is text."""
    cells = [[f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    cells.insert(0, list(titles))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield ""
    for *numbers, text in cells:
        yield "  ".join([*map(str.rjust, numbers, widths), text]).rstrip()
