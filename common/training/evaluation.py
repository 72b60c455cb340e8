"""Scores each row once, on any number of ranks, and returns the results in dataset order."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from common import stopping
from common.data import Draws, seed_generators
from common.data.batching import fill_batches
from common.data.checks import checked_lengths
from common.data.machine import to_device
from common.data.shares import Collate, Indexable
from common.files.atomic import write_json, write_json_lines
from common.settings import Machine
from common.training import out_of_memory
from common.training.hardware import autocast, loader_for
from common.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    predictions: Sequence[Mapping[str, Any]]
    """An object for each row, with `prediction`."""

    def summary(self) -> dict[str, float]:
        return {"count": len(self.predictions), **self.metrics}


def predict_rows(
    model: nn.Module,
    predict: Callable[[Any, Any], Iterable[T]],
    dataset: Indexable,
    machine: Machine,
    world: World,
    *,
    collate: Collate | None = None,
    lengths: ArrayLike | None = None,
) -> list[T]:
    """What `predict(model, batch)` gives for each row, in dataset order, on every rank.

    `predict` returns plain values or arrays, one for each row of the batch. The batches and their noise
    don't depend on the world size, so neither does their rounding.
    """
    everything = np.arange(len(dataset))
    batches = fill_batches(
        Draws(0, everything, everything),
        None if lengths is None else checked_lengths(lengths, len(dataset)),
        min(machine.eval_batch, machine.device_batch or machine.eval_batch),
        machine.device_tokens,
    )
    loader = loader_for(dataset, collate, None, machine, world.device)
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    mine: dict[int, T] = {}
    loaded = loader.batches(islice(batches, world.rank, None, world.size))
    with torch.no_grad(), world.pulse.watched(), closing(loaded):
        for draws, batch, noise_seed in loaded:
            if stopping.interrupts():
                break
            world.pulse.beat()
            seed_generators(noise_seed, world.device)
            with (
                out_of_memory.explained(len(draws), limit="--eval-batch"),
                autocast(world.device, machine.precision),
            ):
                outputs = predict(model, to_device(batch, world.device))
            mine.update(zip(draws.rows.tolist(), outputs, strict=True))
    # One by one, since model.train() would also wake the layers that a recipe has frozen.
    for module, training in modes:
        module.training = training
    merged = {row: output for theirs in world.gather(mine) for row, output in theirs.items()}
    if len(merged) < len(dataset):
        raise stopping.Interrupted
    return [merged[row] for row in range(len(dataset))]


def report_scores(
    scores: Mapping[str, Scores], folder: Path | None, results: Mapping[str, Any] | None = None
) -> None:
    """Logs the scores. Into a folder go the predictions, then results.json with the first set as `eval`."""
    summaries = {name: scored.summary() for name, scored in scores.items()}
    for name, summary in summaries.items():
        log.info("%s: %s", name, describe(summary))
    if folder is None:
        return
    folder.mkdir(parents=True, exist_ok=True)
    for index, (name, scored) in enumerate(scores.items()):
        write_json_lines(
            folder / (f"predictions-{name}.jsonl" if index else "predictions.jsonl"), scored.predictions
        )
    first = {"eval_set": name, "eval": summaries[name]} if (name := next(iter(scores), "")) else {}
    write_json(folder / "results.json", {**(results or {}), **first, **summaries})


def describe(metrics: Mapping[str, float]) -> str:
    return "  ".join(
        f"{name} {value}" if name == "count" else f"{name} {value:.4f}" for name, value in metrics.items()
    )
