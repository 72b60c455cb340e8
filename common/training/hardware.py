"""Process-wide torch settings, and moving batches to the device."""

import os
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from common import stopping
from common.data import ShareLoader
from common.data.shares import Collate, Indexable
from common.settings import Machine

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def configure(threads: int | None, exact: bool) -> None:
    """Call this before any work on a device."""
    if threads or exact:
        torch.set_num_threads(threads or 1)
    if exact:
        # cuBLAS is repeatable only with a fixed workspace.
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, _HALF_TYPES.get(precision), enabled=precision in _HALF_TYPES)


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves the tensors inside dicts, lists and tuples."""
    if device.type == "cpu":
        return batch
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def loader_for(
    dataset: Indexable, collate: Collate | None, seed: int, machine: Machine, device: torch.device
) -> ShareLoader:
    pinned = device.type == "cuda"
    return ShareLoader(
        dataset, collate, seed, machine.workers, pin_memory=pinned, worker_init_fn=stopping.ignore_in_worker
    )
