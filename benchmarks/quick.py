"""The `quick` presets on a GPU, beside `laptop`: each whole command's time and validation score."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

_METRICS = {"translation": "bleu", "imagenet": "accuracy"}
_SCALED_UP = {
    "translation": "--width 256 --feed-forward 1024 --dropout 0.3 --lr 3e-3 --max-tokens 8192",
    "imagenet": "--widths 64 64 128 256 384 --image-size 160 --augment trivial --global-batch 128",
}
"""A card has room for a wider model and larger steps. These are first guesses, which no GPU has tuned."""
_REHEARSED = {
    "translation": "--max-steps 2 --precision fp32 --max-tokens 256 --layers 1 --decoder-layers 1 --beams 1",
    "imagenet": "--max-steps 2 --precision fp32 --global-batch 8 --image-size 64",
}


def scores(data: Path | None, flags: Sequence[object], rehearses: bool) -> Iterator[tuple[str, str]]:
    """Without `data`, the recipes learn their demos."""
    for recipe, metric in _METRICS.items():
        shared = [*(_real_data(data)[recipe] if data else []), "--eval-every", 100_000, *flags]
        scaled_up = f"quick {_SCALED_UP[recipe]}" + ("" if rehearses else " --epochs 30")
        for name, words in {"laptop": "laptop", "quick": "quick", "quick, scaled up": scaled_up}.items():
            command = [recipe, "--preset", *words.split(), *shared, *_REHEARSED[recipe].split() * rehearses]
            seconds, results = _whole_command(command)
            yield f"{recipe} {name}", f"{metric} {results[metric]:.3g} in {seconds:.0f} s"


def _real_data(folder: Path) -> dict[str, list[object]]:
    return {
        "translation": ["--data", folder / "translation/multi30k", "--src", "en", "--tgt", "de"],
        "imagenet": ["--data", folder / "image/imagenette-224"],
    }


def _whole_command(words: Sequence[object]) -> tuple[float, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        out, began = Path(folder, "run"), time.perf_counter()
        command = ["common.cli", "train", *words, "--out", out, "--cache-dir", folder]
        subprocess.run([sys.executable, "-m", *map(str, command)], check=True, stdout=sys.stderr)
        return time.perf_counter() - began, json.loads((out / "results.json").read_text())["eval"]
