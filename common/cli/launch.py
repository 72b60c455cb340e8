"""Decides who starts the processes, and builds the launcher's command line."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from common.cli.rank import Job, run_rank
from common.cli.supervisor import supervise
from common.settings import Machine

__all__ = ["Job", "start"]

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def start(job: Job) -> int:
    """Runs the job to its end, and returns its exit status."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return run_rank(job)
    machine = job.settings
    nproc = 1 if machine.launcher == "python" else machine.nproc or max(1, _count_gpus(machine))
    if nproc == 1 and machine.launcher != "torchrun":
        # No launcher started this process, so these are left over, and would make it wait for other ranks.
        for name in _RANK_VARIABLES:
            os.environ.pop(name, None)
        return run_rank(job)
    # A rendezvous at port 0 takes a free one, so that two jobs on a machine never meet.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={nproc}", *rendezvous]
    return supervise([*command, "-m", "--", *job.module_and_flags], _environment(nproc))


def _environment(nproc: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // nproc)),
        # Else each rank warns that DDP looked for unused parameters and found none.
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        # By default SIGUSR1 would kill torchrun, instead of reaching the ranks.
        "PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
    }
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    # The ranks must import the code that this process did, whatever lies in the working folder.
    return {
        **defaults,
        **os.environ,
        "PYTHONSAFEPATH": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }


def _count_gpus(machine: Machine) -> int:
    """As torch sees them. Asking takes seconds, so only a machine with a GPU driver does."""
    has_driver = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists() or Path("/dev/kfd").exists()
    if machine.device == "cpu" or not has_driver or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return 0
    asked = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(asked, check=True, stdout=subprocess.PIPE).stdout.split()[-1])
