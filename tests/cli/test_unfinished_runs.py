"""eval, predict, export and load take an unfinished run's newest checkpoint."""

import logging
import shutil

import pytest

from common.files import account, revisions
from common.runtime.errors import InputError
from common.serving import load
from common.serving.unfinished import as_saved_model
from common.settings.recipes import saved_model_of
from support import CPU, contents, lines, on_ranks, results
from toy.commands import command
from toy.every_recipe import tiny

# best/ is then the model of the checkpoint's step, as training itself has saved it.
STOP = ["--max-steps", 9, "--eval-every", 2, "--stop-at", 2]


def stopped(case, folder, *more):
    recipe, flags = tiny(case, folder)
    assert not command("train", recipe, *flags, *STOP, *more, "--out", folder / "run")
    return folder / "run"


def files(folder):
    others = ("README.md", "samestep.json")
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name not in others)
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return stopped("bert", tmp_path_factory.mktemp("stopped"), "--save-every", 1)


@pytest.mark.parametrize(
    "case",
    [
        "bert --lora-rank 2 --ema 0.9",
        "tagging --exact --micro-batches 2",
        "translation",
        "imagenet",
        "mnist --holdout 0.1",
        "tacotron2 --decoder durations",
    ],
)
def test_the_checkpoint_gives_the_model_that_training_would_save(case, tmp_path):
    run = stopped(case, tmp_path)
    before = contents(run)
    with as_saved_model(*saved_model_of(run)) as saved:
        assert files(saved) == files(run / "best")
    assert contents(run) == before and not saved.exists()


def test_every_command_takes_it_and_says_so(run, tmp_path, caplog):
    dev = run.parent / "data/dev.csv"
    for name, model in {"run": run, "best": run / "best"}.items():
        command("eval", model, "--data", dev, "--out", tmp_path / name)
        command("predict", model, "--input", dev, "--output", tmp_path / f"{name}.jsonl")
    assert results(tmp_path / "run") == results(tmp_path / "best")
    assert lines(tmp_path / "run.jsonl") == lines(tmp_path / "best.jsonl")
    assert load(run)(["red cat"]) == load(run / "best")(["red cat"])
    assert caplog.text.count("its newest checkpoint, of step 2 of 9") == 3


def test_a_program_that_loads_it_keeps_its_own_revisions_and_account(run):
    account.take()
    account.note("own")
    with revisions.pinned([f"own/model@{'a' * 40}"]):
        load(run)
        assert revisions.commit_of("own/model") == "a" * 40 and account.take() == ["own"]


@pytest.mark.slow
def test_an_export_states_that_its_run_was_unfinished(run, tmp_path):
    command("export", run, "--to", "onnx", "--out", tmp_path)
    assert (tmp_path / "model.onnx").exists() and "at step 2 of 9" in (tmp_path / "README.md").read_text()


def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, tmp_path, caplog):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "checkpoints/step-00000002/tensors.safetensors").write_bytes(b"")
    with caplog.at_level(logging.WARNING):
        assert load(copy)(["red cat"]) != load(run / "best")(["red cat"])
    assert "of step 1 of 9" in caplog.text


def test_other_data_is_refused_and_moved_data_found_as_the_error_says(tmp_path):
    run = stopped("bert", tmp_path)
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved")
    for file in (tmp_path / "data").iterdir():  # The same rows and lengths, but the classes in another order.
        file.write_text(file.read_text().replace(",blue", ",teal"))
    with pytest.raises(InputError, match=r"(?s)train data has changed.*--stop-at 1, or use .*best"):
        load(run)
    command("train", "bert", "--config", run / "config.toml", "--out", run, "--data", moved, "--stop-at", 1)
    assert load(run)(["blue cat"]) == load(run / "best")(["blue cat"])


def _train_sharded_and_score(flags, folder, world):
    command("train", "bert", *flags, *STOP, "--shard", "--out", folder / "run", world=world)
    command("eval", folder / "run", "--data", folder / "data", "--out", folder / "scores", world=world)


@pytest.mark.slow
def test_ranks_share_the_model_of_a_sharded_checkpoint(tmp_path):
    on_ranks(2, _train_sharded_and_score, tiny("bert", tmp_path)[1], tmp_path)
    command("eval", tmp_path / "run/best", "--data", tmp_path / "data", "--out", tmp_path / "best", world=CPU)
    assert results(tmp_path / "scores") == results(tmp_path / "best")
