"""The interface, which is also the whole implementation for a single process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class World:
    """Every rank must make the same calls in the same order."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, local_rank: int = 0) -> None:
        self.device, self.rank, self.size, self.local_rank = device, rank, size, local_rank

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums over ranks, in place."""
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrites the tensor with `source`'s."""

    def exchange(self, slices: Tensor) -> Tensor:
        """Sends row r of `slices` to rank r. Row r of the result came from rank r."""
        return slices

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def on_main(self, work: Callable[[], T]) -> T:
        """Does the work on rank 0 alone. Every rank waits for it, and gets its result or its Ending."""
        return work()

    def wrap(self, module: nn.Module) -> nn.Module:
        """A module whose backward pass averages the gradients over ranks. The weights must agree already."""
        return module

    def accumulating(self, wrapped: nn.Module) -> AbstractContextManager[None]:
        """Keeps the gradients of a forward and backward pass on this rank, for a later pass to send."""
        return nullcontext()

    def close(self) -> None:
        """Leaves the world in good order. A rank that fails exits without this."""
