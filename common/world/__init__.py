"""The processes of a job. Nothing outside this folder and the command line asks which launcher runs."""

import os

import torch

from common.errors import InputError
from common.world.base import World
from common.world.distributed import DistributedWorld

__all__ = ["DistributedWorld", "World", "join"]


def join(device: str = "auto") -> World:
    """The world that the launcher's variables describe, with each process on its local rank's GPU."""
    size, local_rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
    chosen = _choose_device(device, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))
    if size == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        return World(chosen)
    return DistributedWorld(chosen, local_rank)


def _choose_device(wanted: str, local_rank: int, local_size: int) -> torch.device:
    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    if not gpus and wanted != "cuda":
        return torch.device("cpu")
    if local_size > gpus:
        raise InputError(
            f"{local_size} processes need a GPU each, but torch sees {gpus}."
            " Lower --nproc, or use --device cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
