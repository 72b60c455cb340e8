"""Names too little /dev/shm at the start. Later it would be a bus error in a loader worker."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from common.runtime.errors import InputError
from common.settings import Machine
from common.settings.kinds import by_hardware, is_by_hardware
from common.world import World

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Machine)

SHARED_MEMORY = Path("/dev/shm")
_DOCKERS_DEFAULT = 64 * 2**20
_FIX = "Give Docker --shm-size 8g or --ipc host, or in Kubernetes mount an emptyDir of medium Memory there"


def check_shared_memory(a_batch: Callable[[], Any], workers: int, world: World) -> None:
    if not SHARED_MEMORY.exists():
        return
    free = shutil.disk_usage(SHARED_MEMORY).free
    if workers and (needed := _needed(_size_of(a_batch()), workers, world)) > free:
        raise InputError(
            f"{SHARED_MEMORY} has {free / 2**20:.1f} MiB free, but the loader workers need about"
            f" {needed / 2**20:.1f}. {_FIX}, or lower --workers."
        )
    if free <= _DOCKERS_DEFAULT and (workers or (world.device.type == "cuda" and world.local_size > 1)):
        log.warning("%s has only %.0f MiB free for workers and NCCL. %s.", SHARED_MEMORY, free / 2**20, _FIX)


def with_workers_that_fit(machine: M, a_batch: Callable[[], Any], world: World) -> M:
    """Lowers a number of workers that nobody has asked for: a default must not end a run."""
    if not (machine.workers and is_by_hardware(machine.workers) and SHARED_MEMORY.exists()):
        return machine
    # Half stays free, for larger batches, for NCCL, and for evaluation's workers beside training's.
    room, size = shutil.disk_usage(SHARED_MEMORY).free / 2, _size_of(a_batch())
    fitting = [workers for workers in range(1, machine.workers + 1) if _needed(size, workers, world) <= room]
    if (workers := max(fitting, default=0)) < machine.workers:
        log.warning(
            "%s has room for only %d of %d loader workers. %s.", SHARED_MEMORY, workers, machine.workers, _FIX
        )
    return replace(machine, workers=by_hardware(workers))


def _size_of(batch: Any) -> int:
    return max(4096, sum(leaf.nbytes for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)))


def _needed(batch_size: int, workers: int, world: World) -> int:
    # Each worker has two batches on their way, while the rank holds one and takes the next.
    return batch_size * (2 * workers + 2) * world.local_size
