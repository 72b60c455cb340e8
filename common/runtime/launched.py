"""Which launcher started this process, if one did. It imports no torch."""

import os
import re
from typing import Literal

Starter = Literal["torchrun", "accelerate", "horovod", "srun"]

STORE_VARIABLE = "SAMESTEP_STORE"
"""Names a folder in which the ranks of a one-machine job meet, so that no port has to be open."""
FOLDER_VARIABLE = "SAMESTEP_WORKING_FOLDER"
"""The folder that a rank on another host is to work in."""

# Slurm numbers its own steps, such as salloc's shell, down from 2**32.
_SLURMS_OWN_STEPS = 2**32 - 16


def starter() -> Starter | None:
    """Each is known by a variable that it always sets, and that people don't."""
    if "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ:
        return "horovod"
    if "ACCELERATE_DYNAMO_MODE" in os.environ:
        return "accelerate"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    return "srun" if in_slurm_step() else None


def in_slurm_step() -> bool:
    """One of several tasks. A batch script and an interactive shell have a task's variables too."""
    step = os.environ.get("SLURM_STEP_ID", "")
    in_step = step.isdecimal() and int(step) < _SLURMS_OWN_STEPS and "SLURM_PTY_PORT" not in os.environ
    return in_step and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def rank() -> int:
    name = {"horovod": "HOROVOD_RANK", "srun": "SLURM_PROCID", None: ""}.get(starter(), "RANK")
    return int(os.environ.get(name, 0))


def slurm_tasks_by_node() -> list[int]:
    """From a list such as `4(x2),3`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def slurm_binds_gpus() -> bool:
    """Whether each task is given GPUs of its own. Asking for GPUs by the task implies that."""
    binding = os.environ.get("SLURM_GPU_BIND") or os.environ.get("SLURM_TRES_BIND", "").partition("gpu:")[2]
    by_task = "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    return "none" not in binding if binding else by_task


def slurm_master() -> tuple[str, int]:
    """The step's first node, and a port of the job's own, unless MASTER_ADDR or MASTER_PORT say otherwise."""
    # `gpu[03-05,9],big` begins with gpu03. A container has no scontrol to ask.
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"]).partition(",")[0]
    # Below 32,768, where Linux hands out no ports by itself.
    port = 12_000 + (int(os.environ["SLURM_JOB_ID"]) * 16 + int(os.environ["SLURM_STEP_ID"])) % 16_000
    return os.environ.get("MASTER_ADDR") or first, int(os.environ.get("MASTER_PORT") or port)
