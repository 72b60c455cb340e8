"""Whole commands, from the start of Python to a saved and scored model, beside a Trainer script.

MiniLM-L6 takes one pass over the first rows of SST-2. Each command has one thread, a process of its own
and no cache of tokens. The rate of the steps alone is from the same runs.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.turns import compare
from common.runtime.runs import METRICS, logged_entries

_ROWS, _ROUNDS = 3200, 3

Command = Callable[[Path, Path, int], tuple[float, float]]
"""Given the data, a folder and a seed, it returns the steps' seconds and the accuracy."""


def trainer(sampling: str, data: Path, out: Path, seed: int) -> tuple[float, float]:
    _run("benchmarks.trainer_script", data, out, sampling, seed)
    results = json.loads((out / "results.json").read_text())
    return results["seconds_for_steps"], results["accuracy"]


def ours(data: Path, out: Path, seed: int) -> tuple[float, float]:
    flags = ["--preset", "laptop", "--epochs", 1, "--device", "cpu", "--log-every", 1, "--seed", seed]
    _run("common.cli", "train", "bert", *flags, "--data", data, "--out", out / "run", "--cache-dir", out)
    seconds = sum(1 / entry["steps_per_second"] for entry in logged_entries(out / "run" / METRICS).values())
    return seconds, json.loads((out / "run/results.json").read_text())["eval"]["accuracy"]


def _run(*words: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def race(data: Path) -> None:
    commands: dict[str, Command] = {"Trainer, grouped": partial(trainer, "group_by_length"), "ours": ours}
    steps: dict[str, list[float]] = defaultdict(list)

    def whole(name: str, command: Command, seed: int) -> float:
        with tempfile.TemporaryDirectory() as out:
            began = time.perf_counter()
            for_steps, accuracy = command(data, Path(out), seed)
            seconds = time.perf_counter() - began
        print(f"{name}: {seconds:.1f} s, {for_steps:.1f} for steps; accuracy {accuracy:.1%}", flush=True)
        steps[name].append(_ROWS / for_steps)
        return _ROWS / seconds

    compare(
        {name: partial(whole, name, commands[name]) for name in commands}, _ROUNDS, "rows a second in all"
    )
    compare({name: steps[name].__getitem__ for name in commands}, _ROUNDS, "rows a second in steps")
    # It is too far behind for the spread of the rounds to matter.
    whole("Trainer", partial(trainer, "random"), 0)


def main(data: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("train.tsv", "dev.tsv"):
            lines = (data / "text/glue/SST-2" / name).read_bytes().splitlines(keepends=True)
            Path(folder, name).write_bytes(b"".join(lines[: 1 + _ROWS]))
        race(Path(folder))
