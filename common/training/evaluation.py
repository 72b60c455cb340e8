"""Scores and predicts each row once, on any number of ranks, in dataset order and a piece at a time."""

import logging
import os
import sys
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from heapq import nlargest
from itertools import islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryFile, gettempdir
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from common.core.replica import evaluating as evaluating
from common.data import Draws, ShareLoader, seed_generators
from common.data.batching import fill_batches
from common.data.drawing import checked_lengths
from common.data.fetching import Collate, Indexable
from common.data.shares import to_device
from common.files.outputs import keep_receipt, remove_scores
from common.files.results import Rows, after_columns, rows_file
from common.reports.page import Listing
from common.runtime import stopping
from common.runtime.atomic import write_json, writing
from common.runtime.errors import InputError
from common.runtime.logs import working
from common.settings import ClassColumns, EvalSettings, Machine, PredictSettings
from common.settings.kinds import by_hardware, is_by_hardware
from common.training.diagnostics import with_workers_that_fit
from common.training.hardware import autocast, loader_for, out_of_memory_explained
from common.training.task import Scores
from common.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")

Row = dict[str, Any]

_BATCHES_A_WORKER = 4
# Enough to find rows of like length for each batch, and to keep many ranks busy.
_ROWS_AT_ONCE = 16_384
_ROWS_SHOWN = 12

# Every rank holds each cell as a Python object, so wide rows are taken fewer at a time.
_CELLS_AT_ONCE = 2**19


def predict_rows(
    model: nn.Module,
    predict: Callable[[Any, Any], Iterable[T]],
    dataset: Indexable,
    machine: Machine,
    world: World,
    *,
    collate: Collate | None = None,
    lengths: ArrayLike | None = None,
    rows: range | None = None,
) -> list[T]:
    """What `predict(model, batch)` gives for each row, in dataset order, on every rank.

    `predict` returns plain values or arrays, one for each row of the batch. The batches and their noise
    don't depend on the world size, so neither does their rounding. A row that loads as None gives None.
    Every rank holds all the outputs, so `predict` should reduce a score for each class to what is needed.
    `rows` takes only a part of the dataset, as `predict_set` does.
    """
    rows = range(len(dataset)) if rows is None else rows
    numbers = np.arange(rows.start, rows.stop, rows.step)
    sizes = None if lengths is None else checked_lengths(lengths, len(dataset))
    most_rows = min(machine.eval_batch, machine.device_batch or machine.eval_batch)
    batches = fill_batches(Draws(0, numbers, numbers), sizes, most_rows, machine.device_tokens)
    parts = list(islice(batches, world.rank, None, world.size))
    if is_by_hardware(machine.workers):
        # Workers start anew for each evaluation, which a few batches don't repay.
        workers = by_hardware(min(machine.workers, len(parts) // _BATCHES_A_WORKER))
        sample = ShareLoader(dataset, collate, 0, train=False).batches(parts[:1])
        machine = with_workers_that_fit(replace(machine, workers=workers), lambda: next(sample).batch, world)
    mine: dict[int, Any] = {}
    loaded = loader_for(dataset, collate, None, machine, world.device).batches(parts)
    waiting = working("predicting", len(parts), "batches")
    with torch.no_grad(), evaluating(model), world.pulse.watched(), closing(loaded), waiting as work:
        for part, (draws, batch, noise_seed) in zip(parts, loaded, strict=True):
            if stopping.interrupts():
                break
            mine.update(dict.fromkeys(part.rows.tolist()))
            if not draws:
                continue
            world.pulse.beat()
            seed_generators(noise_seed, world.device)
            explained = out_of_memory_explained(len(draws), limit="--eval-batch")
            with explained, autocast(world.device, machine.precision):
                outputs = list(predict(model, to_device(batch, world.device)))
            mine.update(zip(draws.rows.tolist(), outputs, strict=True))
            work.done += 1
    merged = {row: output for theirs in world.gather(mine) for row, output in theirs.items()}
    if len(merged) < len(rows):
        raise stopping.Interrupted
    return [merged[row] for row in rows]


def predict_set(
    model: nn.Module,
    predict: Callable[[Any, Any], Iterable[Row]],
    dataset: Indexable,
    machine: Machine,
    world: World,
    *,
    collate: Collate | None = None,
    lengths: ArrayLike | None = None,
    known: Callable[[int], Row] = lambda _: {},
) -> Sequence[Row]:
    """As `predict_rows`, for `Scores.predictions` of any size: a large set's rows are kept on disk.

    `predict` gives a dict of plain values for each row. It follows what is `known` from the row's number.
    """
    count = len(dataset)
    kept: list[Row] | _Spooled = [] if count <= _ROWS_AT_ONCE else _Spooled()
    predict_piece = partial(predict_rows, model, predict, dataset, machine, world, collate=collate)
    with working("scoring", count if count > _ROWS_AT_ONCE else None, "rows") as work:
        # The pieces don't depend on the world size, so neither do the batches.
        for first in range(0, count, _ROWS_AT_ONCE):
            piece = range(count)[first : first + _ROWS_AT_ONCE]
            found = zip(piece, predict_piece(lengths=lengths, rows=piece), strict=True)
            kept.extend([known(number) | row for number, row in found])
            work.done = len(kept)
    return kept


class _Spooled(Sequence[Row]):
    """Rows in a temporary file."""

    def __init__(self) -> None:
        self._file, self._offsets = TemporaryFile(), array("q", [0])  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def extend(self, rows: list[Row]) -> None:
        with writing(Path(gettempdir())):
            for row in rows:
                # Unlike JSON, MessagePack keeps NaN.
                self._offsets.append(self._offsets[-1] + self._file.write(msgspec.msgpack.encode(row)))
            self._file.flush()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return [self[each] for each in place]
        start, end = self._offsets[place : place + 2]
        return msgspec.msgpack.decode(os.pread(self._file.fileno(), end - start, start))


def score_sets(
    sets: Mapping[str, T], score: Callable[[T], Scores], config: EvalSettings, world: World
) -> None:
    """`samestep eval`: scores each set, logs the scores, and writes them to --out. Call it on all ranks."""
    scores = {name: score(each) for name, each in sets.items()}
    world.on_main(lambda: report_scores(scores, config.out))


def report_scores(
    scores: Mapping[str, Scores], folder: Path | None, results: Mapping[str, Any] | None = None
) -> None:
    """Logs the scores. Into a folder go the predictions, then results.json with the first set as `eval`.

    They take the place of all that an earlier call wrote there.
    """
    summaries = {name: {**scored.summary(), **scored.notes} for name, scored in scores.items()}
    for name, scored in scores.items():
        notes = "".join(f"\n  {topic} {note}" for topic, note in scored.notes.items())
        log.info("%s: %s%s", name, describe(scored.summary()), notes)
    if folder is None:
        return
    remove_scores(folder)
    for index, (name, scored) in enumerate(scores.items()):
        stem = f"predictions-{name}" if index else "predictions"
        for ending in ("jsonl", "txt") if scored.also_as_text else ("jsonl",):
            with rows_file(folder / f"{stem}.{ending}", ending == "txt", "eval") as add:
                add(scored.predictions)
    first = {"eval_set": name, "eval": summaries[name]} if (name := next(iter(scores), "")) else {}
    # Apart from the sets' own entries, which programs read as flat tables.
    details = {name: scored.details for name, scored in scores.items() if scored.details}
    by_class = {"by_class": details} if details else {}
    write_json(folder / "results.json", {**(results or {}), **first, **summaries, **by_class})
    keep_receipt(folder / "results.json", "eval")


def summarise(scores: Mapping[str, Scores]) -> dict[str, float]:
    """A validation's figures. With several sets: each metric's mean, and each set's own as `SET/METRIC`."""
    first, *others = scores.values()
    if not others:
        return first.summary()
    means = {metric: fmean(scored.metrics[metric] for scored in scores.values()) for metric in first.metrics}
    apart = {f"{name}/{metric}": value for name in scores for metric, value in scores[name].metrics.items()}
    return {"count": sum(len(scored.predictions) for scored in scores.values()), **means, **apart}


def describe(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {n:{'d' if isinstance(n, int) else '.4f'}}" for name, n in metrics.items())


def show_samples(scores: Scores | None, title: str = "Some predictions") -> Iterator[Listing]:
    """For `Task.show`: a few predictions, spread evenly over the set."""
    if scores and scores.predictions:
        yield _listing(title, _spread(scores.predictions))


def show_mistakes(
    scores: Scores | None, cells: Callable[[int, Mapping[str, Any]], Mapping[str, Any]] | None = None
) -> Iterator[Listing]:
    """For `Task.show`: a few rows whose `prediction` is not their `label`.

    If the rows have a `confidence`, the surest are shown, since there the label is often at fault, and else
    those of the highest `loss`. `cells` gives the columns to show, from a row's number in its set and the
    row. Default: the row itself.
    """
    rows = scores.predictions if scores else []
    if not (wrong := [number for number, row in enumerate(rows) if row["prediction"] != row["label"]]):
        return
    if "confidence" in rows[0]:
        title, shown = (
            "The surest mistakes",
            nlargest(_ROWS_SHOWN, wrong, lambda n: (rows[n]["confidence"], rows[n].get("loss", 0))),
        )
    elif "loss" in rows[0]:
        title, shown = "The largest errors", nlargest(_ROWS_SHOWN, wrong, lambda n: rows[n]["loss"])
    else:
        title, shown = "Some mistakes", list(_spread(wrong))
    yield _listing(title, [cells(number, rows[number]) if cells else rows[number] for number in shown])


def _spread(items: Sequence[T]) -> Sequence[T]:
    return items[:: -(-len(items) // _ROWS_SHOWN)]


def _listing(title: str, rows: Sequence[Mapping[str, Any]]) -> Listing:
    return Listing(title, list(rows[0]), [list(row.values()) for row in rows])


class Input(NamedTuple):
    """One thing to predict from, for `predict_file`."""

    value: Any
    """What the predictor takes, such as a text."""
    line: int | None = None
    """Its line in the input file. If given, it is written before the prediction, as `line`."""
    cells: Sequence[Any] = ()
    """Its whole row in the input table, for --keep-columns."""


def predict_file(
    config: PredictSettings,
    read: Callable[[], Iterable[Input]],
    predictor: Callable[[list[Any]], Rows],
    world: World,
    *,
    headings: Sequence[str] = (),
    classes: Sequence[str] = (),
    as_text: bool = False,
) -> None:
    """Writes a prediction for each input to `config.output`: CSV, TSV or JSON Lines. Call it on all ranks.

    Args:
        read: Reads `config.input`. It is called twice, so that a fault is found before the long work.
        predictor: Gives a row for each of some values, as the result of a recipe's `predictor` does.
        headings: The names of each input's `cells`. If given, those cells are written first.
        classes: A classifier's classes, which tell how wide --probabilities makes a row.
        as_text: Write only each row's "prediction", one on each line.
    """
    if not (count := sum(1 for _ in read())):
        raise InputError(f"{config.input} has no lines")

    def predict(inputs: list[Input]) -> Rows:
        found = predictor([each.value for each in inputs])
        rows = [
            row if each.line is None else {"line": each.line, **row}
            for each, row in zip(inputs, found, strict=True)
        ]
        return after_columns(rows, headings, (each.cells for each in inputs)) if headings else rows

    width = len(headings) + (added_columns(classes, config) if isinstance(config, ClassColumns) else 0)
    write_predictions(config.output, read(), count, predict, world, as_text, width)


def write_predictions(
    output: Path,
    inputs: Iterable[T],
    count: int,
    predict: Callable[[list[T]], Rows],
    world: World,
    as_text: bool = False,
    width: int = 0,
) -> None:
    """As `predict_file`, for `count` inputs of any kind. `output` appears only once it is whole.

    `width` is the number of a row's columns, if they may be many. Wide rows are taken fewer at a time.
    """
    remaining, adders = iter(inputs), []
    at_once = min(_ROWS_AT_ONCE, max(1, _CELLS_AT_ONCE // max(1, width)))
    with ExitStack() as file, working("predicting", count, "rows") as work:
        world.on_main(lambda: adders.append(file.enter_context(rows_file(output, as_text))))
        while some := list(islice(remaining, at_once)):
            world.on_main(partial(lambda rows: adders[0](rows), predict(some)))
            work.done += len(some)
        world.on_main(file.close)
    log.info("wrote %d predictions to %s", work.done, output)


def require_texts(inputs: Iterable[object]) -> None:
    """Refuses any input but a text, since a program may hand a recipe's `predictor` anything."""
    for each in inputs:
        if not isinstance(each, str):
            raise InputError(f"the model takes texts, and not {each!r:.80}")


def with_class_columns(
    rows: Iterable[dict[str, Any]],
    logits: Tensor,
    classes: Sequence[str],
    wanted: ClassColumns,
    multi_label: bool = False,
) -> list[dict[str, Any]]:
    """A batch's predictions, with the columns that --top-k and --probabilities ask for."""
    if not wanted.needs_probabilities:
        return list(rows)
    chances = (logits.sigmoid() if multi_label else logits.softmax(1)).numpy(force=True)
    # All rows share the headings, which would otherwise take most of their memory.
    headings = [sys.intern(f"p({name})") for name in classes] if wanted.probabilities else []
    rows = [dict(row) for row in rows]
    for row, values in zip(rows, chances.astype(float), strict=True):
        likeliest = np.argsort(-values, kind="stable")[: wanted.top_k].tolist() if wanted.top_k else []
        for place, number in enumerate(likeliest, 1):
            row[f"class_{place}"] = classes[number]
            row[f"probability_{place}"] = round(float(values[number]), 6)
        if headings:
            row.update(zip(headings, values.round(6).tolist(), strict=True))
    return rows


def added_columns(classes: Sequence[str], wanted: ClassColumns) -> int:
    """How many columns `with_class_columns` adds, for the `width` of `write_predictions`."""
    return 2 * min(wanted.top_k or 0, len(classes)) + len(classes) * wanted.probabilities
