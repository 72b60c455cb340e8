"""Fits loading to the machine: how many workers, and getting batches onto the device early."""

import math
import os
from collections.abc import Generator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .shares import MicroBatch

# Beyond this, more workers mostly add memory and start-up time.
_MOST_WORKERS = 16
_RANKS_ON_NODE = ("LOCAL_WORLD_SIZE", "HOROVOD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "PADDLE_LOCAL_SIZE")


def visible_cores() -> int:
    """Those in the affinity mask, for each of which torch starts a thread."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allowed_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """What the affinity mask and a container's quota leave. os.cpu_count() gives the whole host's."""
    cores = visible_cores()
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No such file, or the quota is "max".
            quota, period = map(int, " ".join((cgroups / name).read_text() for name in names).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def cores_per_rank(ranks: int) -> int:
    """Where no launcher says how many of the `ranks` share this node, all are taken to."""
    here = next((int(os.environ[name]) for name in _RANKS_ON_NODE if name in os.environ), None)
    # A Slurm task that is a rank itself has its cores to itself, and may see no others.
    is_a_task = here is None or os.environ.get("SLURM_STEP_NUM_TASKS") == str(ranks)
    if is_a_task and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(allowed_cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, allowed_cores() // (here or min(ranks, torch.cuda.device_count() or ranks)))


def auto_workers(ranks: int) -> int:
    """One core of a rank's share stays with the rank itself."""
    return min(cores_per_rank(ranks) - 1, _MOST_WORKERS)


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves the tensors inside dicts, lists and tuples, and any other batch that has a `to` of its own."""
    if device.type == "cpu":
        return batch
    if hasattr(batch, "to") and not isinstance(batch, torch.Tensor):
        return batch.to(device)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def prefetched(loaded: Iterable[MicroBatch], device: torch.device) -> Generator[MicroBatch]:
    """On CUDA, copies the next batch on a stream of its own while the current one is computed."""
    if device.type != "cuda":
        yield from (part._replace(batch=to_device(part.batch, device)) for part in loaded)
        return
    copies, ready = torch.cuda.Stream(device), None
    for part in loaded:
        with torch.cuda.stream(copies):
            coming = part._replace(batch=to_device(part.batch, device))
        if ready is not None:
            yield ready
        compute, ready = torch.cuda.current_stream(device), coming
        compute.wait_stream(copies)
        for leaf in tree_leaves(dict(ready.batch) if hasattr(ready.batch, "keys") else ready.batch):
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                # Else the copy stream could reuse its memory while the compute stream still reads it.
                leaf.record_stream(compute)
    if ready is not None:
        yield ready
