"""Adds up gradients in micro-batch order, so that the bits don't depend on who computed what."""

from collections.abc import Sequence

import torch
from torch import nn

from common.world import World
from common.world.flat import views_like


class OrderedSum:
    """Each rank owns one slice of the gradient, and adds every rank's part of it in turn.

    An all-reduce moves as much data, but adds in an order that depends on the world size.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], world: World) -> None:
        self._parameters, self._world = parameters, world
        width = -(-sum(parameter.numel() for parameter in parameters) // world.size)
        self._slices = torch.zeros(world.size, width, dtype=parameters[0].dtype, device=world.device)
        self._total = torch.zeros_like(self._slices[0])
        self._views = views_like(parameters, self._slices)

    def add_round(self, computing_ranks: int) -> None:
        """Takes the gradient of one micro-batch from each of the first ranks. Every rank calls this."""
        for parameter, view in zip(self._parameters, self._views, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad)
                parameter.grad = None
        for part in self._world.exchange(self._slices)[:computing_ranks]:
            self._total += part

    def finish(self) -> None:
        """Makes the sum every parameter's gradient on every rank, and starts again from zero."""
        self._slices[self._world.rank] = self._total
        self._total.zero_()
        # On Gloo, a broadcast from each rank is several times faster than one all-gather.
        for owner, piece in enumerate(self._slices):
            self._world.broadcast(piece, owner)
        for parameter, view in zip(self._parameters, self._views, strict=True):
            parameter.grad = view
