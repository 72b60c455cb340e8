"""Runs ours and its peers in turn, and prints the median ratios with their spread. Use a quiet machine."""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

NAMES = (
    "bert",
    "bert_commands",
    "bert_predict",
    "sweep",
    "tagging",
    "serving",
    "translation",
    "speech",
    "lm",
    "lm_memory",
    "images",
    "store",
    "loop",
    "ddp",
    "adapters",
    "audit",
    "data",
    "saving",
    "lora",
    "sharding",
    "startup",
    "growth",
    "launches",
    "mislabelled",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="see docs/performance.md")
    given = parser.parse_args()
    if unknown := set(given.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}. The choices are: {', '.join(NAMES)}.")
    if len(given.names) == 1:
        print(f"# {given.names[0]}", flush=True)
        os.environ["OMP_NUM_THREADS"] = "1"
        importlib.import_module(f"benchmarks.{given.names[0]}").main(given.data)
    else:  # A process each, so that none inherits another's memory.
        commands = (
            [sys.executable, "-m", "benchmarks", n, "--data", given.data] for n in given.names or NAMES
        )
        sys.exit(max(subprocess.run(command).returncode for command in commands))
