"""Counts the CPU cores that a rank may use, and from that its loader workers."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

from .environment import claimed_ranks_on_node, slurm_cores_of_rank
from .transfer import prefetched, to_device

__all__ = ["allowed_cores", "auto_workers", "cores_per_rank", "prefetched", "to_device", "visible_cores"]

# Beyond this, more workers mostly add memory and start-up time.
_MOST_WORKERS = 16


def visible_cores() -> int:
    """The cores in this process's affinity mask. By default torch starts a thread for each."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allowed_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that the affinity mask and a container's CPU quota allow.

    `os.cpu_count()` gives the whole host's, and that many threads would be throttled.

    Args:
        cgroups: Where the control groups are mounted.
    """
    cores = visible_cores()
    # The quota is in one file under cgroup v2, and in two under v1.
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No such file, or the quota is "max".
            quota, period = map(int, " ".join((cgroups / name).read_text() for name in names).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def cores_per_rank(ranks: int) -> int:
    """The cores that each rank can use without taking another's, in a job of `ranks` processes."""
    ranks_on_node = claimed_ranks_on_node()
    if (own := slurm_cores_of_rank(ranks)) is not None:
        return min(allowed_cores(), own)
    if not ranks_on_node:
        # No launcher says, so assume that the node is full: a rank for each GPU, or all ranks without GPUs.
        ranks_on_node = min(ranks, torch.cuda.device_count() or ranks)
    return max(1, allowed_cores() // ranks_on_node)


def auto_workers(ranks: int) -> int:
    """The DataLoader workers for each of `ranks` processes. One core stays with the training process."""
    return min(cores_per_rank(ranks) - 1, _MOST_WORKERS)
