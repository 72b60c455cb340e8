"""A sweep of 2 rates and 3 folds, beside the same `samestep train` commands in a loop.

MiniLM-L6 trains for an epoch on ten of banking77's intents. Each side starts without a cache, and may use all
cores. Flags may follow, as in `python -m benchmarks.sweep DATA --epochs 3`. With `--exact --micro-batches 1`,
both sides must give the same weights.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common.files.digest import digest_file

_GRID = ["--vary", "lr=1e-4,2e-4", "--folds", "3"]


def _samestep(*words: object) -> str:
    # The other benchmarks have one thread.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-m", "common.cli", *map(str, words)]
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
    if ended.returncode:
        sys.exit(ended.stdout)
    return ended.stdout


def race(flags: list[object]) -> None:
    seconds, weights = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("sweep", "loop"):
            out = Path(folder, name)
            sweep = ["sweep", "bert", *flags, *_GRID, "--cache-dir", f"{out}-cache", "--out", out]
            loop = [shlex.split(line)[1:] for line in _samestep(*sweep, "--dry-run").splitlines()]
            began, used = time.perf_counter(), sum(os.times()[2:4])
            for command in [sweep] if name == "sweep" else loop:
                _samestep(*command)
            seconds[name] = time.perf_counter() - began
            weights[name] = [digest_file(path) for path in sorted(out.glob("*/final/model.safetensors"))]
            used = sum(os.times()[2:4]) - used
            print(f"{name}: {len(weights[name])} runs in {seconds[name]:.1f} s and {used:.0f} core-seconds")
    print(f"the sweep takes {seconds['sweep'] / seconds['loop']:.0%} of the loop's time", flush=True)
    if "--exact" in flags:
        assert weights["sweep"] == weights["loop"], "the exact runs' weights differ"
        print("their weights are the same, to the bit")


def main(data: Path, *flags: str) -> None:
    usual = ["--preset", "laptop", "--epochs", "1", "--device", "cpu"]
    race([*usual, "--data", data / "text/tiny-banking10", *flags])


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
