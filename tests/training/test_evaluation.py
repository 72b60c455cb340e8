from dataclasses import replace

import pytest
import torch

from common.runtime.errors import InputError
from common.runtime.runs import read_record
from common.training import predict_rows
from support import CPU, lines, on_ranks, results, weights_hash
from toy.config import laptop
from toy.ranks import train_toy
from toy.train import Sequences, collate, make_model

SIZES = (1, 2, 4, 13)


def scored(limits, world):
    outcomes = []
    for size in SIZES:
        config = replace(laptop(), rows=size, **limits)
        model, dataset, seen = make_model(config), Sequences(config, noise=False), []
        model.tokens.eval()

        def predict(model, batch, seen=seen):
            seen.append(batch)
            return zip(batch["rows"].tolist(), model(batch)[1].tolist(), strict=True)

        outputs = predict_rows(
            model, predict, dataset, config, world, collate=collate, lengths=dataset.lengths
        )
        assert model.norm.training and not model.tokens.training and model.norm.num_batches_tracked == 0
        for batch in seen:
            assert len(batch["rows"]) <= limits.get("device_batch", 64)
            assert len(batch["rows"]) == 1 or batch["mask"].numel() <= limits.get("device_tokens", 10**6)
        outcomes.append((outputs, [row for batch in seen for row in batch["rows"].tolist()]))
    return outcomes


@pytest.mark.parametrize("ranks", [3, 5])
@pytest.mark.parametrize("limits", [{}, {"device_batch": 2}, {"device_tokens": 12}])
def test_each_row_is_scored_once_in_order_with_the_same_bits(ranks, limits):
    (alone,), many = on_ranks(1, scored, limits), on_ranks(ranks, scored, limits)
    for index, size in enumerate(SIZES):
        assert [row for row, _ in alone[index][0]] == list(range(size))
        assert all(theirs[index][0] == alone[index][0] for theirs in many)
        assert sorted(row for theirs in many for row in theirs[index][1]) == list(range(size))


@pytest.mark.parametrize(("settings", "steps"), [({}, [5, 10, 15]), ({"eval_every": 4}, [4, 8, 12, 15])])
def test_validation_comes_each_epoch_or_every_n_steps(tmp_path, settings, steps):
    run = train_toy(tmp_path, log_every=7, **settings)
    entries = lines(run / "metrics.jsonl")
    assert [entry["step"] for entry in entries if "eval" in entry] == steps
    assert [entry["step"] for entry in entries] == sorted({1, 7, 14, *steps})
    assert results(run)["eval"] == entries[-1]["eval"]


def test_the_best_model_is_kept_and_patience_ends_the_run(tmp_path):
    settings = {"eval_every": 2, "schedule": "constant", "warmup": None}
    run = train_toy(
        tmp_path / "run", 2, scripted_scores=(float("nan"), 0.2, 0.7, 0.7, 0.6), patience=2, **settings
    )
    summary = results(run)
    assert (summary["step"], summary["eval"]["accuracy"]) == (10, 0.6)
    assert summary["best"] == {"step": 6, "count": 53, "accuracy": 0.7}
    six_steps = train_toy(tmp_path / "six", 2, epochs=None, max_steps=6, **settings)
    assert weights_hash(run, "best") == weights_hash(six_steps) != weights_hash(run)


def test_patience_is_remembered_across_a_stop(tmp_path):
    settings = {"eval_every": 1, "scripted_scores": (0.5,) * 20, "patience": 4}
    train_toy(tmp_path, stop_at=3, **settings)
    assert results(train_toy(tmp_path, **settings))["step"] == 5
    assert read_record(tmp_path / "best" / "samestep.json")["step"] == 1


def test_a_generator_predicts_in_the_precision_asked_for():
    def types(model, batch):
        yield from (row.dtype for row in model(batch))

    machine = replace(laptop(), precision="bf16")
    assert predict_rows(torch.nn.Linear(1, 1), types, torch.ones(2, 1), machine, CPU) == [torch.bfloat16] * 2


def test_an_unknown_metric_is_named(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'accuracy'"):
        train_toy(tmp_path, metric="acuracy")
