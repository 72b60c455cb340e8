"""The processes of a job. Nothing outside this folder and the command line asks which launcher runs."""

import os

import torch

from common import launched
from common.errors import InputError
from common.world.base import World
from common.world.distributed import DistributedWorld

__all__ = ["DistributedWorld", "World", "join"]


def join(device: str = "auto") -> World:
    """The world that the launcher's variables describe, with each process on its local rank's GPU."""
    starter = launched.starter()
    if starter == "srun":
        _adopt_slurms_variables()
    names = (
        ("HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE")
        if starter == "horovod"
        else ("LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    local_rank, local_size = (
        (int(os.environ.get(names[0], 0)), int(os.environ.get(names[1], 1))) if starter else (0, 1)
    )
    chosen = _choose_device(device, local_rank, local_size)
    # These two are imported late, since they are slow to load or may be missing.
    if starter == "horovod":
        from common.world.horovod import HorovodWorld

        return HorovodWorld(chosen, local_rank, local_size)
    if starter == "accelerate":
        from common.world.accelerated import join_accelerate

        return join_accelerate(chosen, local_rank, local_size)
    return DistributedWorld(chosen, local_rank, local_size) if starter else World(chosen)


def _adopt_slurms_variables() -> None:
    address, port = launched.slurm_master()
    os.environ.update(
        RANK=os.environ["SLURM_PROCID"],
        WORLD_SIZE=os.environ["SLURM_STEP_NUM_TASKS"],
        LOCAL_RANK=os.environ["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=str(launched.slurm_tasks_by_node()[int(os.environ["SLURM_NODEID"])]),
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
    )


def _choose_device(wanted: str, local_rank: int, local_size: int) -> torch.device:
    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    if not gpus and wanted != "cuda":
        return torch.device("cpu")
    # Asked for a GPU a task, Slurm shows each task only its own.
    if (
        gpus == 1
        and launched.starter() == "srun"
        and {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"} & set(os.environ)
    ):
        local_rank, local_size = 0, 1
    if local_size > gpus:
        raise InputError(
            f"{local_size} processes need a GPU each, but torch sees {gpus}."
            " Lower --nproc, or use --device cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
