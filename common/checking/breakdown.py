"""Where a step's loss and gradient come from: by micro-batch, by layer and by row."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from common.checking.tasks import share_of, undone, without_noise
from common.data import Share, ShareLoader
from common.training import Stepper, Task, pieces
from common.training.losses import WholeStepLoss
from common.training.rows import described

T = TypeVar("T")


def breakdown(stepper: Stepper, task: Task, share: Share, top: int) -> list[str]:
    """Three tables about the step that is to come next, of `top` lines at most. Every rank calls this."""
    with undone(stepper):
        lines = [*_by_micro_batch_and_layer(stepper, share, top)]
    with undone(stepper), without_noise(stepper.model):
        return [*lines, *_by_row(stepper, task, share, top)]


def _by_micro_batch_and_layer(stepper: Stepper, share: Share, top: int) -> Iterator[str]:
    world, is_one_loss = stepper.world, isinstance(stepper.loss, WholeStepLoss)
    trained = {name: each for name, each in stepper.model.named_parameters() if each.requires_grad}
    totals, mine = {name: torch.zeros_like(each) for name, each in trained.items()}, []
    # With sharded weights, every rank computes every micro-batch.
    own_sizes = {index: len(part.draws) for index, part in share.micro_batches.items()}
    sizes = {index: size for theirs in world.gather(own_sizes) for index, size in theirs.items()}
    for index, terms in stepper.passes(share):
        gradients = {name: each.grad for name, each in trained.items() if each.grad is not None}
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
    singly = share_of(loader, step, [step[place : place + 1] for place in range(len(step))], world)
    mine = {}
    for place, terms in stepper.passes(singly):
        norm = pieces.norms([p.grad for p in stepper.model.parameters() if p.grad is not None]).norm()
        # A whole-step loss has no part for each row. How hard it pulls on the row's embedding stands in.
        size = float(loss.pull_on_rows(place)) if isinstance(loss, WholeStepLoss) else sum(terms.values())
        mine[place] = size, float(norm)
    found = {place: pair for theirs in world.gather(mine) for place, pair in theirs.items()}
    worst = _largest_first({place: size for place, (size, _) in found.items()})[:top]
    rows = [
        (row := int(step.rows[place]), *found[place], " | ".join(described(task, row))) for place in worst
    ]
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
    cells = [
        [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in [titles, *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield ""
    for *numbers, text in cells:
        yield "  ".join([*map(str.rjust, numbers, widths), text]).rstrip()
