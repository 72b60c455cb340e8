"""Names too little /dev/shm at the start. Later it would be a bus error in a loader worker."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from common.errors import InputError
from common.world import World

log = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
_DOCKERS_DEFAULT = 64 * 2**20
_FIX = "Give Docker --shm-size 8g or --ipc host, or in Kubernetes mount an emptyDir of medium Memory there"


def check_shared_memory(a_batch: Callable[[], Any], workers: int, world: World) -> None:
    if not SHARED_MEMORY.exists():
        return
    free = shutil.disk_usage(SHARED_MEMORY).free
    if workers:
        size = sum(leaf.nbytes for leaf in tree_leaves(a_batch()) if isinstance(leaf, torch.Tensor))
        # Each worker has two batches on their way, while the rank holds one and takes the next.
        needed = max(size, 4096) * (2 * workers + 2) * world.local_size
        if needed > free:
            raise InputError(
                f"{SHARED_MEMORY} has {free / 2**20:.1f} MiB free, but the loader workers need about"
                f" {needed / 2**20:.1f}. {_FIX}, or lower --workers."
            )
    if free <= _DOCKERS_DEFAULT and (workers or (world.device.type == "cuda" and world.local_size > 1)):
        log.warning("%s has only %.0f MiB free for workers and NCCL. %s.", SHARED_MEMORY, free / 2**20, _FIX)
