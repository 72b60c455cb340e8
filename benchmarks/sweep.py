"""A sweep of 2 rates and 3 folds, beside the same `samestep train` commands in a loop.

MiniLM-L6 trains on ten of banking77's intents. Each contender starts without a cache, and may use all cores.
A second, shorter pair is exact, and must give the same weights.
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
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout


def race(flags: list[object]) -> None:
    seconds, weights = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("sweep", "loop"):
            out = Path(folder, name)
            sweep = ["sweep", "bert", *flags, *_GRID, "--cache-dir", f"{out}-cache", "--out", out]
            loop = [shlex.split(line)[1:] for line in _samestep(*sweep, "--dry-run").splitlines()]
            began = time.perf_counter()
            for command in [sweep] if name == "sweep" else loop:
                _samestep(*command)
            seconds[name] = time.perf_counter() - began
            weights[name] = [digest_file(path) for path in sorted(out.glob("*/final/model.safetensors"))]
            print(f"{name}: {len(weights[name])} runs in {seconds[name]:.1f} s", flush=True)
    print(f"the sweep takes {seconds['sweep'] / seconds['loop']:.0%} of the loop's time", flush=True)
    if "--exact" in flags:
        assert weights["sweep"] == weights["loop"], "the exact runs' weights differ"
        print("their weights are the same, to the bit")


def main(data: Path) -> None:
    flags: list[object] = ["--preset", "laptop", "--data", data / "text/tiny-banking10", "--device", "cpu"]
    race(flags)
    race([*flags, "--exact", "--micro-batches", 1, "--max-steps", 3])
