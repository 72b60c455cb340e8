"""How long `samestep --help` takes, and a recipe's second run from the end of its imports to step 1."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from common import cli
from common.cli import rank

ROUNDS = 3
DATA = {
    "mnist": [],
    "bert": ["text/glue/SST-2"],
    "imagenet": ["image/imagenette-224"],
    "translation": ["translation/multi30k", "--src", "en", "--tgt", "de"],
    "tacotron2": ["tts/ljspeech-85"],
}


def main(data: Path) -> None:
    for words in (["--help"], ["train", "bert", "--help"]):
        times = []
        for _ in range(3 * ROUNDS):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "common.cli", *words], check=True, capture_output=True)
            times.append(time.perf_counter() - began)
        print(f"samestep {' '.join(words)}: {statistics.median(times):.2f} s")
    for recipe, given in DATA.items():
        flags = [f"--data={data / given[0]}", *given[1:]] if given else []
        words = ["train", recipe, "--preset=laptop", "--device=cpu", *flags]
        # The first run builds the caches.
        importing, starting = map(
            statistics.median, zip(*[_run(words) for _ in range(1 + ROUNDS)][1:], strict=True)
        )
        print(
            f"{recipe}: imports {importing:.1f} s, and then {starting:.1f} s until step 1 begins", flush=True
        )


def _run(words: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "benchmarks.startup", *words, "--out", out]
        output = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout
    return list(map(float, output.split()[-2:]))


if __name__ == "__main__":
    times, call = [time.perf_counter()], rank.call

    def first_step(*_: Any) -> NoReturn:
        print(times[1] - times[0], time.perf_counter() - times[1])
        sys.exit()

    def after_imports(*arguments: Any) -> None:
        times.append(time.perf_counter())
        patch("common.training.Stepper.take", first_step).start()
        call(*arguments)

    with patch.object(rank, "call", after_imports):
        cli.main()
