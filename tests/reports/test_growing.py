"""Memory that does not grow with the classes times the rows, nor with a run's length."""

import importlib
import json
import math
import time
import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn

from common.checking.compare import compare
from common.cli.options import recipe_of
from common.runtime.runs import write_record
from common.settings import ClassColumns, Machine
from common.training import checkpoints, classes, evaluation, predict_set, write_predictions
from common.training.classes import AveragePrecision, rows_by_class
from common.training.evaluation import added_columns, with_class_columns
from support import CPU, lines, on_ranks, results, train_recipe
from toy.every_recipe import tiny


def peak_of(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_wide_predictions_are_made_a_few_at_a_time(tmp_path):
    names, wanted, held = [f"c{n}" for n in range(3000)], ClassColumns(probabilities=True, top_k=2), []

    def predict(some):
        held.append(len(some))
        return [{"prediction": row} for row in some]

    width = added_columns(names, wanted)
    assert width == len(with_class_columns([{}], torch.zeros(1, 3000), names, wanted)[0])
    write_predictions(tmp_path / "out.jsonl", range(2000), 2000, predict, CPU, width=width)
    assert sum(held) == 2000 and max(held) * width < 10**6


def test_scores_by_class_keep_nothing_for_a_row():
    few = [{"label": row % 7, "prediction": row % 5} for row in range(1000)]
    assert peak_of(rows_by_class, few * 10) < 1.5 * peak_of(rows_by_class, few)


def mean_precision(scores, labels, world):
    classes._SCORES_AT_ONCE = 100
    with AveragePrecision(world) as precision:
        # The third rank gets no rows.
        for first in range(30 * world.rank, len(scores), 60) if world.rank < 2 else ():
            precision.add(scores[first : first + 30], labels[first : first + 30])
        return precision.mean()


def test_average_precision_is_scikit_learns_with_ties_and_on_several_ranks():
    chance = np.random.default_rng(0)
    labels = chance.random((200, 6)) < [0.5, 0.1, 0.02, 0, 1, 0.3]
    scores = (chance.normal(size=labels.shape) + labels).round(1)
    theirs = np.mean([average_precision_score(labels[:, n], scores[:, n]) for n in (0, 1, 2, 4, 5)])
    assert on_ranks(3, mean_precision, scores, labels) == [pytest.approx(theirs)] * 3


def write_traced(folder, steps, last_row=0):
    write_record(folder / "run.json", {"recipe": "toy", "settings": {}, "inputs": {}})
    (folder / "config.toml").touch()
    entries = ({"step": step, "rows": [*range(1000, 1064), last_row * (step == steps[-1])]} for step in steps)
    (folder / "trace.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return folder


def test_compare_holds_one_step_of_a_trace_at_a_time(tmp_path):
    def compared(steps):
        assert f"The rows first differ at step {steps}." in compare(*pairs[steps])

    # The second run was traced only from a resume on.
    pairs = {
        steps: [write_traced(tmp_path / f"{steps}-{n}", range(1 + 9 * n, steps + 1), n) for n in (0, 1)]
        for steps in (200, 2000)
    }
    compared(200)  # The first call fills caches.
    assert peak_of(compared, 2000) < 1.5 * peak_of(compared, 200)


def test_pruning_takes_time_in_step_with_the_checkpoints(tmp_path):
    def seconds(count):
        for step in range(count):
            (tmp_path / f"{count}/step-{step:08d}").mkdir(parents=True)
        began = time.thread_time()
        checkpoints.save(tmp_path / str(count), count, {}, keep=count)
        return time.thread_time() - began

    assert seconds(4000) < 30 * seconds(400)
    assert checkpoints.saved_steps(tmp_path / "400") == list(range(1, 401))


def scored_in_pieces(at_once, world):
    evaluation._ROWS_AT_ONCE, machine = at_once, Machine(eval_batch=3)

    def describe(_, batch):
        return [{"prediction": [f"é{row}"], "loss": math.inf} for row in batch.tolist()]

    with patch.object(evaluation, "predict_rows", wraps=evaluation.predict_rows) as predicted:
        rows = predict_set(
            nn.Identity(),
            describe,
            range(23),
            machine,
            world,
            lengths=range(1, 24),
            known=lambda row: {"line": row + 2},
        )
    sizes = [len(call.kwargs["rows"]) for call in predicted.call_args_list]
    return sizes, list(rows), rows[-1], rows[4:6]


def test_a_large_set_is_scored_in_pieces_and_read_back_in_order():
    rows = [{"line": row + 2, "prediction": [f"é{row}"], "loss": math.inf} for row in range(23)]
    assert on_ranks(2, scored_in_pieces, 11) == [([11, 11, 1], rows, rows[-1], rows[4:6])] * 2


@pytest.mark.parametrize("recipe", ["bert", "imagenet"])
def test_eval_gives_the_same_in_pieces(recipe, tmp_path, monkeypatch):
    train_recipe(recipe, [*tiny(recipe, tmp_path)[1], "--max-steps", 1, "--out", run := tmp_path / "run"])
    monkeypatch.setattr(evaluation, "_ROWS_AT_ONCE", 4)
    settings = recipe_of(f"recipes.{recipe}").eval_settings(data=tmp_path / "data", out=tmp_path / "out")
    with patch.object(evaluation, "TemporaryFile", wraps=evaluation.TemporaryFile) as opened:
        importlib.import_module(f"recipes.{recipe}.predict").evaluate(run / "final", settings, CPU)
    assert opened.called and results(settings.out)["eval"] == pytest.approx(results(run)["eval"], rel=1e-4)
    ours, theirs = (
        [(row["label"], row["prediction"]) for row in lines(folder / "predictions.jsonl")]
        for folder in (settings.out, run)
    )
    assert ours == theirs
