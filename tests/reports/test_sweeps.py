"""`samestep compare` of many runs."""

import base64
import json
import re
import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest

from common.checking.compare import compare, compare_many
from common.reports.sweep import Sweep
from common.runtime.errors import InputError
from support import ROOT, results, samestep, train_recipe

pytestmark = pytest.mark.xdist_group("sweeps")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("<b>$sweep$")
    for lr, seed in [(0.01, 1), (0.001, 0), (0.01, 0), (0.01, 2)]:
        flags = ["--max-steps", 4, "--log-every", 1, "--lr", lr, "--seed", seed]
        train_recipe("mnist", [*flags, "--out", folder / f"{lr}-{seed}"])
    return sorted(folder.iterdir())


def test_the_table_has_what_differs_and_the_mean_and_spread_over_seeds(runs):
    table = Sweep([*runs, runs[0]]).table()
    low, *high = (results(run)["test"]["accuracy"] for run in runs)
    assert table.columns == ["runs", "test accuracy", "seeds", "--lr"] and stdev(high) > 0
    assert [row[1:] for row in table.rows] == [
        [f"{low:.4g}", "0", "0.001"],
        [f"{fmean(high):.4g} ± {stdev(high):.2g}", "0 1 2", "0.01"],
    ]


def test_the_command_writes_a_page_with_a_colour_for_each_group(runs, tmp_path):
    (tmp_path / "train.log").touch()
    output = samestep("compare", *runs, tmp_path / "train.log", "--html", tmp_path / "runs.html")
    page = (tmp_path / "runs.html").read_text()
    assert "0 1 2" in output and "train.log is no run folder" in output and "<b>" not in page
    drawn = base64.b64decode(re.search('base64,([^"]+)', page)[1]).decode()
    legend = re.findall(r'color: (#\w+)">.*?--lr</span> ([\d.]+)<', page)
    assert legend == [("#1f77b4", "0.001"), ("#ff7f0e", "0.01")]
    assert "#ff7f0e" in drawn and "#2ca02c" not in drawn


def test_runs_that_are_unfinished_or_on_other_data_are_no_further_seeds(runs, tmp_path):
    usual = ["--max-steps", 4, "--lr", 0.001, "--seed", 5]
    train_recipe("mnist", [*usual, "--stop-at", 2, "--out", tmp_path / "stopped"])
    train_recipe("mnist", [*usual, "--data", "synthetic", "--preset", "laptop", "--out", tmp_path / "noise"])
    table = Sweep([runs[0], tmp_path / "stopped", tmp_path / "noise"]).table()
    assert table.columns[3:5] == ["--data", "state"]
    assert [row[3:5] for row in table.rows] == [
        ["None", "finished"],
        ["None", "unfinished"],
        ["synthetic", "finished"],
    ]
    assert table.rows[1][1] == ""


def test_a_released_run_differs_only_in_what_was_set_otherwise(tmp_path, monkeypatch):
    stored = ROOT / "tests/stored/release-0.1"
    monkeypatch.chdir(tmp_path)
    shutil.copytree(stored / "data/digits", "data/digits")
    (released,) = stored.glob("stopped/mnist-*")
    # Its config.toml also brings the defaults of that time, of which some have changed since.
    flags = ["--config", released / "config.toml", "--data", "data/digits", "--seed", 1]
    train_recipe("mnist", [*flags, "--stop-at", 3, "--out", "new"])
    assert Sweep([released, Path("new")]).table().columns == ["runs", "seeds"]
    listed = {
        line.split(":")[0].strip() for line in compare(released, Path("new")) if line.startswith("  --")
    }
    assert listed - {"--data"} == {"--seed"}


def test_faults_are_named(runs, tmp_path):
    for folders, html, metric, message in [
        (runs, None, "acuracy", "Did you mean 'accuracy'"),
        (runs, runs[0] / "report.html", None, "a run's own report"),
        (runs, runs[0] / "results.json", None, "takes the name of a page"),
        ([*runs, tmp_path / "none"], None, None, "not written by samestep"),
    ]:
        with pytest.raises(InputError, match=message):
            list(compare_many(folders, html, metric))


def test_forks_of_other_steps_and_repeats_of_a_seed_get_rows_of_their_own(runs, tmp_path):
    for step in (0, 4):
        train_recipe(
            "mnist", ["--fork", runs[0], "--fork-step", step, "--max-steps", 6, "--out", tmp_path / str(step)]
        )
    table = Sweep(
        [tmp_path / "0", tmp_path / "4", shutil.copytree(tmp_path / "4", tmp_path / "again")]
    ).table()
    assert table.columns[3] == "--fork-step" and [row[2:4] for row in table.rows] == [
        ["0", "0"],
        ["0", "4"],
        ["0", "4"],
    ]


def rescored(run, folder, lr, seed, validation, test, fold=None, rows=10, is_low=False):
    """The records of a run like this one, with other settings and scores."""
    record = json.loads((run / "run.json").read_text()) | {"lower_is_better": is_low}
    record["settings"] |= {"lr": lr, "seed": seed, "fold": fold}
    record["inputs"] = {"the train set": str(fold)}
    scores = {"count": rows, "accuracy": validation}
    sets = {"val": scores, "test": {"count": 5, "accuracy": test}, "best": {"step": 4, **scores}}
    (folder := folder / f"{lr}-{seed}-{fold and fold[0]}").mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "results.json").write_text(json.dumps({"step": 4, "metric": "accuracy", **sets}))
    return folder


@pytest.mark.parametrize(
    ("is_low", "second", "verdict"),
    [
        (False, (0.7, 0.8), "--lr 2 leads by 0.2, which is more than the spread"),
        (False, (0.4, 0.8), "--lr 2 leads by 0.05, which is within the spread"),
        (True, (0.7, 0.8), "--lr 1 leads by 0.2, which is more than the spread"),
        (False, (0.7,), "--lr 2 leads by 0.15, which may be chance"),
    ],
)
def test_validation_alone_ranks_and_the_lead_is_held_against_the_seeds(
    runs, tmp_path, is_low, second, verdict
):
    folders = [
        rescored(runs[0], tmp_path, lr, seed, score, test=1 - score, is_low=is_low)
        for lr, scores in [(1, (0.5, 0.6)), (2, second)]
        for seed, score in enumerate(scores)
    ]
    sweep = Sweep(folders)
    assert sweep.table().rows[0][-1] == verdict[5] and sweep.as_text()[-1].startswith(verdict)


def test_test_scores_and_other_validation_sets_rank_nothing(runs, tmp_path):
    assert "a test set must not choose" in Sweep(runs).as_text()[-1]
    unlike = [rescored(runs[0], tmp_path, lr, 0, lr / 10, 0, rows=lr) for lr in (1, 2)]
    assert "validate on different rows" in Sweep(unlike).as_text()[-1]


def test_as_many_rows_of_other_data_rank_nothing(runs, tmp_path):
    folders = [rescored(runs[0], tmp_path, lr, 0, lr / 10, 0) for lr in (1, 2)]
    record = json.loads((folders[1] / "run.json").read_text()) | {"inputs": {"the train set": "other"}}
    (folders[1] / "run.json").write_text(json.dumps(record))
    for ids, verdict in [("aa", "leads by"), ("ab", "validate on different rows")]:
        for folder, its in zip(folders, ids, strict=True):
            (folder / "predictions.jsonl").write_text(json.dumps({"id": its}) + "\n")
        assert verdict in Sweep(folders).as_text()[-1]


def test_a_lead_is_given_only_in_the_metric_that_is_shown(runs, tmp_path):
    sweep = Sweep(rescored(runs[0], tmp_path, lr, 0, lr / 10, 0) for lr in (1, 2))
    assert "leads by" in [*sweep.remarks("accuracy")][-1]
    assert [*sweep.remarks("loss")][-1] == "To choose by loss, train the runs with --metric loss."


def test_folds_are_pooled_by_their_rows_and_a_missing_one_wins_nothing(runs, tmp_path):
    folders = [rescored(runs[0], tmp_path, 2, 0, 1.0, 1.0, "1/2", 30)]
    for seed, first in enumerate([0.8, 0.4]):
        folders += [rescored(runs[0], tmp_path, 1, seed, first, 0.2, "1/2", 30)]
        folders += [rescored(runs[0], tmp_path, 1, seed, 0.4, 0.4, "2/2", 10)]
    table = Sweep(folders).table()
    assert table.columns == ["runs", "val accuracy", "test accuracy", "seeds", "--lr", "state"]
    assert [row[1:] for row in table.rows] == [
        ["0.55 ± 0.21", "0.3 ± 0", "0 1", "1", "finished"],
        ["1", "1", "0", "2", "1 of 2 folds"],
    ]
    assert Sweep(folders[:1]).table().rows[0][-1] == "1 of 2 folds"


def test_a_setting_is_listed_only_for_the_runs_that_use_it(runs, tmp_path):
    usual = ["--max-steps", 1, "--lr", 0.001]
    for seed in (1, 2):
        train_recipe("mnist", [*usual, "--holdout", 0.1, "--split-seed", seed, "--out", tmp_path / str(seed)])
    assert "--split-seed" not in Sweep([runs[0], tmp_path / "1"]).table().columns
    differences = Sweep([runs[0], tmp_path / "1", tmp_path / "2"]).differences
    assert sorted(each["--split-seed"] for each in differences) == ["", "1", "2"]


def test_changed_defaults_that_do_nothing_are_no_difference(runs, tmp_path):
    older = shutil.copytree(runs[0], tmp_path / "older")
    record = json.loads((older / "run.json").read_text())
    for name in ("minus_one", "class_depth", "split_duplicates"):
        del record["settings"][name]
    del record["unused"]
    (older / "run.json").write_text(json.dumps(record))
    assert Sweep([older, *runs[1:]]).table().columns == ["runs", "test accuracy", "seeds", "--lr"]
