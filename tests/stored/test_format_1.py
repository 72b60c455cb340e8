"""What format 1 wrote must open in every later release. Never write format-1/ anew: add a folder beside it.

Its run is `mnist` on data/ with the flags below, stopped at step 3. expected/ is that run without a stop.
"""

import shutil
from pathlib import Path

import pytest

from common.checking.compare import compare
from common.data import TarShards
from common.settings import EvalSettings
from recipes.mnist.predict import evaluate
from support import CPU, lines, losses, results, train_recipe
from toy.every_recipe import tiny

FLAGS = ["--data", "data", "--global-batch", 8, "--epochs", 3, "--log-every", 1, "--trace"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "stored"))


@pytest.mark.parametrize("flags", [FLAGS, ["--config", "run/config.toml"]], ids=["flags", "config"])
def test_the_run_resumes_with_the_steps_that_it_would_have_taken(flags, caplog):
    run, expected = Path("run"), Path("expected")
    with caplog.at_level("INFO", "common"):
        train_recipe("mnist", [*flags, "--out", run])
    assert "resuming after step 3 of 9" in caplog.text
    assert lines(run / "trace.jsonl") == lines(expected / "trace.jsonl")
    assert losses(run) == pytest.approx(losses(expected), abs=1e-3)
    predictions = [
        {key: row[key] for key in ("prediction", "label")} for row in lines(run / "predictions.jsonl")
    ]
    assert predictions == lines(expected / "predictions.jsonl")


def test_the_finished_run_is_scored_and_compared(tmp_path):
    evaluate(Path("expected/final"), EvalSettings(data=Path("data"), out=tmp_path / "scores"), CPU)
    assert results(tmp_path / "scores")["eval"] == results(Path("expected"))["eval"]
    assert "The rows agree in 3 steps." in compare(Path("run"), Path("expected"))


def test_the_shards_are_read_and_trained_on(tmp_path):
    assert TarShards("pairs/train")[1]["json"] == {"en": "red dog", "de": "röt Hund"}
    assert TarShards("images/train")[0]["txt"] == "blue/blue0.jpg"
    for recipe, shards, rows in [("translation", "pairs", 3), ("imagenet", "images", 3)]:
        flags = [*tiny(recipe, tmp_path / recipe)[1], "--data", shards, "--max-steps", 1, "--out", recipe]
        train_recipe(recipe, flags + ["--split-rule", "none"] * (recipe == "translation"))
        assert results(Path(recipe))["train_rows"] == rows
