"""Finds out which rank this process is."""

import os

import torch.distributed as dist


def find_rank(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """(rank, world size) from the arguments, else torch.distributed, else torchrun's variables."""
    if (rank is None) != (world_size is None):
        raise ValueError("give both rank and world_size, or neither")
    if rank is None or world_size is None:
        rank, world_size = _launchers_rank()
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is not among the {world_size} ranks, which count from 0")
    return rank, world_size


def _launchers_rank() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    # RANK and WORLD_SIZE alone may be left over in a shell, and would hide most of the data.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but torchrun did not start this process and there is"
            " no process group: call init_process_group first, pass rank and world_size, or unset it"
        )
    return 0, 1
