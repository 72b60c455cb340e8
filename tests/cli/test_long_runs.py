"""No run of months begins unasked, and every run says how long it will take."""

import logging
import re
import shlex
from pathlib import Path

import pytest

from common.cli.options import refusal_on_cpu, training_settings
from common.runtime.errors import InputError
from common.settings.machine import Gpu, Hardware
from common.training.step import StepResult
from common.training.tracking import Tracker
from support import CPU, run_command
from toy.commands import command
from toy.sentences import write_lines, write_parallel

SMALL = ["--src", "en", "--tgt", "de", "--layers", 1, "--width", 32, "--max-tokens", 200]


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("recipe", ["imagenet", "tacotron2", "translation"])
def test_the_refusal_comes_before_the_data_and_its_commands_are_accepted(recipe):
    with pytest.raises(InputError, match="no GPU") as refusal:
        command("train", recipe, "--data", "not read")
    quick, regardless = (shlex.split(line) for line in re.findall(r"\n  (.*)", str(refusal.value)))
    assert quick == ["samestep", "train", recipe, "--data", "not read", "--preset", "quick"]
    package = f"recipes.{recipe}"
    assert training_settings(package, regardless[3:]) == training_settings(package, ["--data", "not read"])
    for flags in (quick[3:], regardless[3:]):
        assert refusal_on_cpu(package, flags, training_settings(package, flags)) is None
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "choice",
    [
        "--epochs 1",
        "--max-steps 9",
        "--stop-at 9",
        "--time-limit 1h",
        "--plan-only",
        "--config a",
        "--model m",
    ],
)
def test_any_choice_lifts_it(choice):
    Path("a").write_text("max_steps = 9")
    flags, package = ["--data", "data", *choice.split()], "recipes.translation"
    assert refusal_on_cpu(package, flags, training_settings(package, flags)) is None


def test_a_gpu_lifts_it():
    with pytest.raises(InputError, match="not-there does not exist"):
        run_command(
            "translation", ["--data", "not-there", *SMALL], hardware=Hardware((Gpu("T4", False, True),))
        )


def test_a_stored_run_resumes_but_new_data_in_its_place_is_refused(monkeypatch):
    flags = ["train", "translation", *SMALL, "--data"]
    assert not command(*flags, write_parallel(Path("data")), "--stop-at", 1)
    (run,) = Path("runs").iterdir()
    monkeypatch.setattr("common.runtime.stopping.requested", lambda: True)
    assert not command(*flags, Path("data").rename("moved"))
    assert not command(*flags, "moved", "--out", run)
    assert max(run.glob("checkpoints/*")).name == "step-00000003"
    for language in ("en", "de"):
        write_lines(Path(f"moved/val.{language}"), ["cat"])
    with pytest.raises(InputError, match="no GPU"):
        command(*flags, "moved")
    assert list(Path("runs").iterdir()) == [run]


@pytest.mark.parametrize(
    ("total", "seconds", "said"),
    [
        (100_010, [300] + [0.864] * 20, "24 hours more, at 0.864 s"),  # The first step compiles.
        (86_403, [20] * 20, "20 days more, at 20 s"),  # Slow steps don't wait for the tenth.
        (8, [1] * 8, "4.0 seconds more, at 1 s"),
    ],
)
def test_the_expected_time_is_said_once(total, seconds, said, tmp_path, caplog):
    caplog.set_level(logging.INFO, "common")
    tracker = Tracker(tmp_path, tmp_path, 0, total, training_settings("toy", []), CPU)
    for step, each in enumerate(seconds, 1):
        tracker.step(step, 1, each, 0, StepResult({"loss": 1}, 1, None, []))
    assert re.findall("expected time: about (.*) a step", caplog.text) == [said]


def test_a_run_that_is_stopped_early_says_it_too(caplog):
    caplog.set_level(logging.INFO, "common")
    run_command("toy", ["--preset", "long", "--stop-at", 2, "--out", "run"])
    (pace,) = re.findall(r"expected time: .* at (\S+) s a step up to step 100000", caplog.text)
    assert float(pace) >= 0.02
