"""Muon (Jordan et al., 2024) for a model's hidden matrices, with AdamW for the rest.

torch's own Muon computes in bf16 even on a CPU that only emulates it, and refuses convolutions.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from common.training.pieces import is_sharded, local, own_part, whole
from common.world import World

_ITERATIONS = 5
_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_BATCH_VALUES = 2**17
"""Small matrices of one shape are orthogonalised together, up to this many values at a time."""

Batch = list[Tensor]


class Muon(torch.optim.AdamW):
    """Groups with `"muon": True` take orthogonalised steps, and the others AdamW's.

    A step is scaled to the size of a typical one of AdamW's (Liu et al., 2025), so one learning rate and
    one weight decay serve both. Given the `world`, its ranks share the work of orthogonalising.
    """

    def __init__(
        self, *arguments: Any, momentum: float = 0.95, world: World | None = None, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._momentum, self._world = momentum, world

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        if closure:
            raise ValueError("Muon takes no closure")
        groups = self.param_groups
        self._orthogonalised_step([group for group in groups if group.get("muon")])
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _orthogonalised_step(self, groups: list[dict[str, Any]]) -> None:
        group_of = {p: group for group in groups for p in group["params"] if p.grad is not None}
        for parameter in group_of:
            state = self.state[parameter]
            if "momentum" not in state:
                # AdamW's loading expects a step count in every parameter's state.
                state.update(momentum=torch.zeros_like(parameter), step=torch.zeros(()))
            state["momentum"].lerp_(parameter.grad, 1 - self._momentum)

        batches = _in_batches(list(group_of))
        if self._world and self._world.size > 1 and not any(map(is_sharded, group_of)):
            results = _spread(batches, self._directions, self._world)
        else:
            results = ((batch, self._directions(batch)) for batch in batches)
        for batch, directions in results:
            for parameter, direction in zip(batch, directions, strict=True):
                lr, weight_decay = group_of[parameter]["lr"], group_of[parameter]["weight_decay"]
                rows = local(parameter).mul_(1 - lr * weight_decay)
                size = lr * 0.2 * max(direction.shape) ** 0.5
                rows.sub_(own_part(_from_matrix(direction, parameter), parameter), alpha=size)

    def _directions(self, batch: list[Any]) -> Tensor:
        nesterov = (whole(p.grad.lerp(self.state[p]["momentum"], self._momentum)) for p in batch)
        return orthogonalised(torch.stack([_as_matrix(values) for values in nesterov])).contiguous()


def _as_matrix(values: Tensor) -> Tensor:
    """A convolution has a row for each output channel. With channels last, that needs no copy."""
    return values.movedim(1, -1).flatten(1)


def _from_matrix(matrix: Tensor, like: Tensor) -> Tensor:
    outputs, inputs, *kernel = like.shape
    return matrix.view(outputs, *kernel, inputs).movedim(-1, 1)


def _in_batches(parameters: list[Tensor]) -> list[Batch]:
    """They don't depend on the number of ranks, since a kernel's rounding may depend on its batch."""
    alike: dict[torch.Size, Batch] = defaultdict(list)
    for parameter in parameters:
        alike[parameter.shape].append(parameter)
    batches = []
    for shape, members in alike.items():
        most = max(1, _BATCH_VALUES // shape.numel())
        batches += [members[start : start + most] for start in range(0, len(members), most)]
    return batches


def _spread(
    batches: list[Batch], compute: Callable[[Batch], Tensor], world: World
) -> Iterator[tuple[Batch, Tensor]]:
    """Each rank computes some of the batches, and gets the results of all."""
    if not batches:
        return
    shares: list[list[Batch]] = [[] for _ in range(world.size)]
    loads = [0] * world.size
    for batch in sorted(batches, key=_cost, reverse=True):
        rank = loads.index(min(loads))
        shares[rank].append(batch)
        loads[rank] += _cost(batch)

    sizes = [[len(batch) * batch[0].numel() for batch in share] for share in shares]
    everyone = batches[0][0].new_empty(world.size, max(map(sum, sizes)))

    def places(row: Tensor, rank: int) -> Iterator[tuple[Batch, Tensor]]:
        for batch, place in zip(shares[rank], row[: sum(sizes[rank])].split(sizes[rank]), strict=False):
            yield batch, place.view(len(batch), len(batch[0]), -1)

    mine = torch.zeros_like(everyone[0])
    for batch, place in places(mine, world.rank):
        place.copy_(compute(batch))
    world.gather_into(everyone, mine)
    for rank, row in enumerate(everyone):
        yield from places(row, rank)


def _cost(batch: Batch) -> int:
    short, long = sorted((len(batch[0]), batch[0].numel() // len(batch[0])))
    return len(batch) * short**2 * min(15 * long, 2 * long + 17 * short)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Brings the singular values of each matrix near 1 by Newton-Schulz iterations, with no SVD."""
    has_bf16 = matrices.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    values = matrices.to(torch.bfloat16 if has_bf16 else torch.float32)
    # The Gram matrix of the shorter side is the cheaper one.
    if is_tall := values.shape[1] > values.shape[2]:
        values = values.mT
    values = values / values.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    # Working on the Gram matrix squares the rounding errors' growth, which bf16 would not survive.
    if values.shape[2] >= 2 * values.shape[1] and not has_bf16:
        values = _all_iterations(values @ values.mT) @ values
    else:
        for _ in range(_ITERATIONS):
            values = _one_iteration(values @ values.mT) @ values
    return (values.mT if is_tall else values).to(matrices.dtype)


def _one_iteration(gram: Tensor) -> Tensor:
    """The matrix by which an iteration multiplies the values that have this Gram matrix."""
    linear, cubic, quintic = _COEFFICIENTS
    factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
    factor.diagonal(dim1=1, dim2=2).add_(linear)
    return factor


def _all_iterations(gram: Tensor) -> Tensor:
    """The product of the iterations' factors. It takes small matrices only, however long the other side."""
    product = factor = _one_iteration(gram)
    for _ in range(_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _one_iteration(gram)
        product = factor @ product
    return product
