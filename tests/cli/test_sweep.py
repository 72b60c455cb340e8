"""`samestep sweep`."""

import os
import shlex
import signal
import sys
from argparse import ArgumentParser

import psutil
import pytest

from common.cli.sweep import sweep
from common.runtime.errors import InputError
from support import (
    ROOT,
    assert_saved_at_its_last_step,
    contents,
    finish,
    lines,
    needs_the_simulator,
    results,
    run_command,
    samestep,
    start,
    wait_for_steps,
    wait_until_gone,
    weights_hash,
)

SWEEP = [sys.executable, "-P", "-m", "common.cli", "sweep"]
AT_ONCE = min(2, len(os.sched_getaffinity(0)))


@pytest.fixture
def work(tmp_path):
    """A folder in which the toy is a recipe of the user's own."""
    (tmp_path / "mine").mkdir()
    for name in ("__init__.py", "config.py", "train.py"):
        code = (ROOT / "tests/toy" / name).read_text()
        (tmp_path / "mine" / name).write_text(code.replace('recipe="toy"', 'recipe="mine"'))
    return tmp_path


def in_process(*flags):
    return sweep(ArgumentParser(), list(map(str, flags)), sys.exit)


def test_folds_give_the_bits_of_single_runs_and_a_second_call_trains_nothing(tmp_path, capsys):
    flags = [
        "mnist",
        "--max-steps",
        5,
        "--exact",
        "--micro-batches",
        2,
        "--vary",
        "lr=1e-7,0.01",
        "--folds",
        2,
    ]
    output = samestep("sweep", *flags, "--out", tmp_path / "sweep")
    assert "--lr 0.01 leads by" in output and "Traceback" not in output
    assert "--lr 1e-07" in (tmp_path / "sweep/sweep.html").read_text().replace("</span>", "")

    in_process(*flags, "--out", tmp_path / "loop", "--dry-run")
    for line in capsys.readouterr().out.splitlines():
        run_command("mnist", shlex.split(line)[3:])
    swept, looped = (sorted((tmp_path / name).glob("lr=*")) for name in ("sweep", "loop"))
    assert len({*map(weights_hash, swept)}) == 4
    assert [*map(weights_hash, swept)] == [*map(weights_hash, looped)]
    assert sum(results(run)["val"]["count"] for run in swept[:2]) == sum(
        results(run)["train_rows"] for run in swept[:2]
    )

    (ranking := tmp_path / "sweep/mislabelled.tsv").write_text(edited := ranking.read_text() + "# mine\n")
    before = [*map(contents, swept)]
    assert "--lr 0.01 leads by" in samestep("sweep", *flags, "--out", tmp_path / "sweep")
    assert [*map(contents, swept)] == before and ranking.read_text() == edited

    longer = [{5: 6, "lr=1e-7,0.01": "lr=1e-7,0.02"}.get(word, word) for word in flags]
    assert "a new --out" in samestep("sweep", *longer, "--out", tmp_path / "sweep", status=2)
    assert sorted((tmp_path / "sweep").glob("lr=*")) == swept


def test_a_failed_run_ends_no_other_and_its_error_is_shown_once(work):
    flags = ["--epochs", 1, "--vary", "unreadable_row=3,None", "--vary", "noise=True,False", "--out", "out"]
    output = samestep("sweep", "mine", *flags, cwd=work, status=2)
    assert output.count("row 3 is unreadable") == 1 and "2 of 4 runs failed" in output
    finished = sorted(path.parent.name for path in work.glob("out/*/results.json"))
    assert finished == ["unreadable_row=None,noise=False", "unreadable_row=None,noise=True"]
    assert "leads by" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_reaches_all_runs_and_the_same_command_goes_on(work, number):
    command = [*SWEEP, "mine", "--max-steps", 20, "--vary", "seed=0,1,2", "--out", "out"]
    threads = ["--threads", len(os.sched_getaffinity(0)) // AT_ONCE]
    process, runs = (
        start(*command, *threads, "--pause", 0.3, cwd=work),
        [work / f"out/seed={n}" for n in range(3)],
    )
    for run in runs[:AT_ONCE]:
        wait_for_steps(process, run, 1)
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, number)
    output = finish(process, 75 if number == signal.SIGINT else -number)
    wait_until_gone(family)
    assert not runs[2].exists() and not any(work.glob("out/*/results.json"))
    if number == signal.SIGINT:
        assert "3 of 3 runs to finish" in output
        for run in runs[:AT_ONCE]:
            assert_saved_at_its_last_step(run, (work / f"out/logs/{run.name}.log").read_text())
        finish(start(*command, cwd=work))
        assert all([each["step"] for each in lines(run / "trace.jsonl")] == [*range(1, 21)] for run in runs)


@needs_the_simulator
def test_each_run_has_a_card_of_its_own(work):
    (work / "nvidia-smi").touch(0o755)  # The command asks torch only where there is a driver.
    variables = {"CUDA_VISIBLE_DEVICES": "1,0", "PATH": f"{work}{os.pathsep}{os.environ['PATH']}"}
    flags = ["mine", "--preset", "long", "--workers", 0, "--vary", "seed=0,1,2", "--out", "out"]
    process = start(*SWEEP, *flags, cwd=work, gpu=True, env=variables)
    for seed in (0, 1):
        wait_for_steps(process, work / f"out/seed={seed}", 1)
    runs = sorted(psutil.Process(process.pid).children(), key=psutil.Process.cmdline)
    cards = [run.environ()["CUDA_VISIBLE_DEVICES"] for run in runs]
    process.terminate()
    assert "3, 2 at a time" in finish(process, 75) and cards == ["1", "0"]
    for seed in (0, 1):
        log = (work / f"out/logs/seed={seed}.log").read_text()
        assert "; cuda in " in log
        assert_saved_at_its_last_step(work / f"out/seed={seed}", log)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary lr=1,x", "--lr takes X"),
        ("--vary lr=1,", "a setting and its values"),
        ("--vary lr=0.1,1e-1", "has the value 1e-1 twice"),
        ("--vary lrr=1,2", "Did you mean '--lr'"),
        ("--vary lr=1,2 --lr 3", "given twice"),
        ("--vary nproc=1,2", "can't be varied"),
        ("--vary exact=False,True", "--exact needs --micro-batches"),
        ("--folds 1", "2 or more"),
        ("--folds 3 --holdout 0.1", "leave out --holdout"),
        ("--folds 3 --nnodes 2", "one machine"),
        ("", "needs --vary"),
        ("--folds 3", "is not empty"),
    ],
)
def test_faults_are_named_before_any_run_starts(flags, message, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match=message):
        in_process("mnist", *flags.split(), "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_values_of_any_kind_get_flags_and_folders_of_their_own(capsys):
    varied = ["--vary", "betas=0.8 0.9", "--vary", 'data=../a b,.._a_b,"../a,b"']
    in_process("mnist", *varied, "--out", "out", "--dry-run")
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert commands[0][3:7] == ["--betas", "0.8", "0.9", "--data=../a b"]
    assert len({words[-1] for words in commands}) == 3 and all(w[-1].count("/") == 1 for w in commands)
