"""torch.distributed, as torchrun sets it up: NCCL on CUDA, Gloo on CPU."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.errors import Ending
from common.world.base import T, World


class DistributedWorld(World):
    def __init__(self, device: torch.device, local_rank: int = 0) -> None:
        on_gpu = device.type == "cuda"
        if not dist.is_initialized():
            dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
        super().__init__(device, dist.get_rank(), dist.get_world_size(), local_rank)
        # Objects, such as a whole checkpoint, should not have to fit on the GPU.
        self._host_group: Any = dist.new_group(backend="gloo") if on_gpu else None

    def sum(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        dist.broadcast(tensor, source)

    def exchange(self, slices: Tensor) -> Tensor:
        received = torch.empty_like(slices)
        dist.all_to_all_single(received, slices)
        return received

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._host_group)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = work()
            except Ending as ending:
                outcome[0] = ending
        dist.broadcast_object_list(outcome, group=self._host_group)
        if isinstance(outcome[0], Ending):
            raise outcome[0]
        return cast(T, outcome[0])

    def wrap(self, module: nn.Module) -> nn.Module:
        # The step averages running statistics itself; a broadcast would keep only rank 0's.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        own_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        return DistributedDataParallel(
            module,
            **own_buffers,
            init_sync=False,
            gradient_as_bucket_view=True,
            # Some models leave parameters unused. This also stops DDP from regrouping its buckets after
            # one step, which would make the first step after a resume sum in another order.
            find_unused_parameters=True,
        )

    def accumulating(self, wrapped: nn.Module) -> AbstractContextManager[None]:
        return cast(DistributedDataParallel, wrapped).no_sync()

    def close(self) -> None:
        dist.destroy_process_group()
