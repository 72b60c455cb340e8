"""The `loop` benchmark on two processes: `Run` and `train()` beside plain DDP, also exact."""

import subprocess
import sys
from pathlib import Path


def main(_: Path) -> None:
    on_two_processes("benchmarks.loop")


def on_two_processes(module: str) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*launcher, "--nproc-per-node=2", "-m", module], check=True)
