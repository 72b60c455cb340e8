"""A fork keeps its parent's history, and can leave steps or rows out."""

import json
import shutil
from contextlib import suppress

import pytest

from common.cli.options import training_settings
from common.runtime.errors import InputError, Stopped
from support import CPU, lines, losses, results, weights_hash
from toy.train import main


def train(out, *flags):
    usual = [] if {"--fork", "--config"} & set(flags) else ["--max-steps", 12, "--schedule", "constant"]
    with suppress(Stopped):
        main(training_settings("toy", list(map(str, [*usual, "--out", out, *flags]))), CPU)
    return out


def rows(run):
    return {entry["step"]: entry["rows"] for entry in lines(run / "trace.jsonl")}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return train(tmp_path_factory.mktemp("parent"), "--save-every", 4, "--keep", 3)


@pytest.mark.parametrize("average", [["--average-last", 5], ["--ema", 0.5]])
def test_an_unchanged_fork_of_a_late_stop_has_the_unbroken_runs_average(average, tmp_path):
    whole, stopped = train(tmp_path / "whole", *average), train(tmp_path / "stop", *average, "--stop-at", 10)
    assert weights_hash(train(tmp_path / "fork", "--fork", stopped)) == weights_hash(whole)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--average-last", 20], "will have only 12 snapshots: the run is too short"),
        (["--average-last", 3, "--patience", 1, "--eval-every", 2], "so final/ is no average"),
        (["--average-last", 11, "--patience", 1, "--eval-every", 2], "so final/ is the mean of 3"),
    ],
)
def test_an_average_of_fewer_snapshots_says_why(flags, said, tmp_path, caplog):
    train(tmp_path, *flags, "--scripted-scores", 0.5, 0.4)
    assert said in caplog.text


@pytest.mark.parametrize("has_parent_in_file", [True, False])
def test_a_fork_killed_before_its_first_checkpoint_forks_again(parent, tmp_path, has_parent_in_file):
    whole = train(tmp_path / "whole", "--fork", parent, "--max-steps", 20, "--lr", 0.001)
    killed = shutil.copytree(whole, tmp_path / "killed", ignore=shutil.ignore_patterns("checkpoints", "res*"))
    if not has_parent_in_file:  # As release 0.1 wrote it.
        kept = [line for line in (killed / "config.toml").read_text().splitlines() if "fork" not in line]
        (killed / "config.toml").write_text("\n".join(kept))
    train(killed, "--config", killed / "config.toml")
    assert (weights_hash(killed), losses(killed)) == (weights_hash(whole), losses(whole))
    assert results(killed)["best"] == results(whole)["best"]


def test_a_fork_has_the_best_model_of_the_whole_history(tmp_path):
    parent = train(tmp_path / "parent", "--scripted-scores", 0.5, 0.9, 0.6)
    worse = train(tmp_path / "worse", "--fork", parent, "--max-steps", 15, "--scripted-scores", 0.7)
    assert results(worse)["best"]["step"] == 10 and weights_hash(worse, "best") == weights_hash(
        parent, "best"
    )
    better = train(tmp_path / "better", "--fork", parent, "--max-steps", 15, "--scripted-scores", 0.95)
    assert results(better)["best"]["step"] == 15


def test_a_fork_onto_other_data_of_the_same_size_begins_an_epoch_and_a_best_of_its_own(tmp_path):
    parent = train(tmp_path / "parent", "--scripted-scores", 0.9, "--stop-at", 7)
    (other := tmp_path / "other.txt").write_text("other images")
    fork = train(tmp_path / "fork", "--fork", parent, "--data", other, "--scripted-scores", 0.1)
    assert sorted(row for step in range(8, 13) for row in rows(fork)[step]) == list(range(53))
    assert results(fork)["best"]["step"] == 12


def test_skipped_steps_change_no_weight_and_later_steps_keep_their_rows(parent, tmp_path):
    fork = train(tmp_path / "fork", "--fork", parent, "--skip-steps", "9-12")
    assert json.loads((fork / "fork.json").read_text())["step"] == 8
    assert weights_hash(fork) == weights_hash(train(tmp_path / "short", "--max-steps", 8))
    middle = train(tmp_path / "middle", "--fork", parent, "--skip-steps", "6-7", 10)
    assert rows(middle) == rows(parent) | {6: [], 7: [], 10: []}
    assert losses(middle)[:5] == losses(parent)[:5] and losses(middle)[7] != losses(parent)[7]


@pytest.mark.parametrize(
    "saved", [b"3\n17\n", b"\xef\xbb\xbf17\r\n\r\n 3 \r\n3", "3\ta text\n# why\n17 # odd\n".encode("utf-16")]
)
def test_excluded_rows_leave_their_steps_and_the_others_stay(parent, tmp_path, saved):
    (listed := tmp_path / "rows.txt").write_bytes(saved)
    fork = train(tmp_path / "fork", "--fork", parent, "--fork-step", 4, "--exclude-rows", listed)
    kept = {
        step: [r for r in step_rows if r not in (3, 17) or step <= 4]
        for step, step_rows in rows(parent).items()
    }
    assert rows(fork) == kept != rows(parent)


@pytest.mark.parametrize(
    ("flags", "listed", "message"),
    [
        (["--fork-step", 5], "1", r"after the steps \[0, 4, 8, 12\] only"),
        (["--skip-steps", "7-3"], "1", "ranges such as"),
        ([], "53", "lists row 53, but there are 53"),
        ([], "1\n-2", "line 2: expected one row's number"),
        ([], "1,2", "line 1: expected one row's number"),
        ([], "# none", "lists no rows"),
    ],
)
def test_what_cannot_be_left_out_is_refused(parent, tmp_path, flags, listed, message):
    (file := tmp_path / "rows.txt").write_text(listed)
    with pytest.raises(InputError, match=message):
        train(tmp_path / "fork", "--fork", parent, "--exclude-rows", file, *flags)
