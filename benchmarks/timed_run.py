"""Times a recipe as users run it, from what its run folder records."""

import importlib
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from common.cli.options import training_settings
from common.errors import Stopped
from common.world import World


def timed_steps(recipe: str, flags: list[str], warm_up: int, steps: int) -> tuple[list[int], float]:
    """The rows of the steps after the warm-up, and their seconds, loading included."""
    with tempfile.TemporaryDirectory() as out:
        flags = [*flags, "--out", out, "--trace", "--log-every", "1", "--stop-at", str(warm_up + steps)]
        with suppress(Stopped):
            settings = training_settings(f"recipes.{recipe}", flags)
            importlib.import_module(f"recipes.{recipe}.train").main(settings, World(torch.device("cpu")))
        return recorded(Path(out), warm_up)


def recorded(run: Path, warm_up: int) -> tuple[list[int], float]:
    trace, metrics = (
        [json.loads(line) for line in (run / name).read_text().splitlines()[warm_up:]]
        for name in ("trace.jsonl", "metrics.jsonl")
    )
    return [row for step in trace for row in step["rows"]], sum(
        1 / step["steps_per_second"] for step in metrics
    )
