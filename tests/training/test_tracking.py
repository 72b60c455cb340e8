import json
import re
import time
from base64 import b64decode

import pytest

from common.cli.options import training_settings
from common.runtime import logs
from common.training import diagnostics
from common.training.step import StepResult
from common.training.tracking import Tracker
from support import CPU, lines, losses, on_ranks, train_recipe
from toy import train as toy
from toy.every_recipe import tiny
from toy.ranks import train_toy
from toy.train import main


def drawings(report):
    return "".join(b64decode(data).decode() for data in re.findall(r'svg\+xml;base64,([^"]+)', report))


def test_the_report_has_the_scores_and_needs_no_network(tmp_path):
    main(training_settings("toy", ["--out", str(tmp_path), "--max-steps", "3"]), CPU)
    report, last = (tmp_path / "report.html").read_text(), lines(tmp_path / "metrics.jsonl")[-1]
    assert f"<td>{last['eval']['accuracy']:.4g}</td>" in report and 0 < last["data_wait"] < 1
    assert "learning rate" in drawings(report) and "validation" not in drawings(report)  # It has one dot.
    assert report.count("src=") == report.count('src="data:') == 8 and "<nothing>" not in report


def test_a_slow_input_is_named_once_and_not_while_workers_start(tmp_path, caplog):
    tracker = Tracker(tmp_path, tmp_path, 0, 99, training_settings("toy", []), CPU)
    result, waits = StepResult({"loss": 1.0}, 1.0, None, []), [1.8] * 5 + [0.2] * 25 + [1.0] * 3
    for step, waited in enumerate(waits, 1):
        tracker.step(step, 8, 2.0, waited, result)
        tracker.record(step, 0, 0.1, result, None)
    assert [entry["data_wait"] for entry in lines(tmp_path / "metrics.jsonl")] == [wait / 2 for wait in waits]
    assert caplog.text.count("the input is the bottleneck") == caplog.text.count("50% of a step") == 1


def test_the_rate_of_tokens_counts_real_ones(tmp_path):
    run = train_toy(tmp_path, max_steps=3, epochs=None)
    lengths = toy.Sequences(training_settings("toy", []), False).lengths
    for entry, step in zip(lines(run / "metrics.jsonl"), lines(run / "trace.jsonl"), strict=True):
        assert entry["tokens_per_second"] / entry["steps_per_second"] == pytest.approx(
            lengths[step["rows"]].sum()
        )
        assert "rank_wait" not in entry and "peak_gpu_gib" not in entry


@pytest.mark.parametrize(("case", "rates"), [("tacotron2", {"frames_per_second"}), ("mnist", set())])
def test_a_recipe_names_what_its_lengths_count(case, rates, tmp_path):
    recipe, flags = tiny(case, tmp_path)
    train_recipe(recipe, [*flags, "--stop-at", 1, "--out", tmp_path / "run"])
    (entry,) = lines(tmp_path / "run/metrics.jsonl")
    assert entry.keys() & {"frames_per_second", "tokens_per_second"} == rates


def with_a_slow_rank(flags, slow_in, world):
    logs.start("toy", world.is_main)
    diagnostics._LEAST_SECONDS, diagnostics._LEAST_STEPS = 0, 4
    collate = toy.collate
    if world.rank == 1 and slow_in == "loading":
        toy.collate = lambda rows: time.sleep(0.2) or collate(rows)
    pause = 0.2 if world.rank == 1 and slow_in == "computing" else 0
    main(training_settings("toy", [*map(str, flags), "--pause", str(pause)]), world)


@pytest.mark.parametrize(
    ("slow_in", "flags"),
    [("computing", []), ("computing", ["--exact", "--micro-batches", 3]), ("loading", [])],
)
def test_the_rank_that_the_others_wait_for_is_named_once(tmp_path, slow_in, flags):
    on_ranks(3, with_a_slow_rank, [*flags, "--out", tmp_path, "--max-steps", 10], slow_in)
    log = (tmp_path / "train.log").read_text()
    assert re.findall(r"rank (\d) on \S+ holds the others up", log) == ["1"]
    assert re.search(r"\d+ tokens/s  ranks wait \d+%", log)
    assert max(entry["rank_wait"] for entry in lines(tmp_path / "metrics.jsonl")) > 0.2


@pytest.mark.parametrize(
    ("count", "seconds", "named"),
    [
        (3, [2.0, 2.1, 2.0], []),
        (4, [4.0, 2.0, 2.0], []),
        (1, [4.0, 0.0, 0.0], []),
        (4, [4.0, 2.0, 3.0], ["c"]),
    ],
)
def test_a_rank_is_judged_by_its_time_for_one_micro_batch(count, seconds, named, caplog):
    watch = diagnostics.Stragglers("abc")
    watch.step(count, [0.0] * 3)
    for step in range(100):
        watch.step(count, [seconds[0], seconds[1] + 5 * (step == 9), seconds[2]] if count > 1 else seconds)
    assert re.findall(r"on (\w) holds", caplog.text) == named


@pytest.mark.parametrize(("steps", "traced"), [(12, [6, 7, 8]), (4, [1, 2, 3]), (1, [0])])
def test_a_profile_has_a_few_whole_steps_and_changes_nothing(tmp_path, steps, traced):
    plain = train_toy(tmp_path / "plain", 2, stop_at=steps)
    run = train_toy(tmp_path / "run", 2, stop_at=steps, profile=True)
    names = [event["name"] for event in json.loads((run / "profile.json").read_text())["traceEvents"]]
    assert {f"ProfilerStep#{step}" for step in traced} <= set(names)
    assert names.count("Optimizer.step#AdamW.step") == len(traced)
    assert losses(run) == losses(plain) and not (plain / "profile.json").exists()
