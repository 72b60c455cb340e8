"""What only real commands can show: signals, exit statuses, messages and what is left behind."""

import os
import pty
import shlex
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from support import TORCHRUN, finish, lines, losses, results, run, start, wait_until

TOY = [sys.executable, "-m", "toy.train"]


@pytest.fixture
def running(tmp_path):
    """Starts a long run. Gives its process, its ranks and all its descendants, once it has taken steps."""
    started = []

    def running(*flags):
        process = start(*TOY, "--preset", "long", "--out", tmp_path, *flags)
        started.append(psutil.Process(process.pid))
        trace = tmp_path / "trace.jsonl"
        wait_until(lambda: process.poll() is not None or (trace.exists() and trace.stat().st_size > 200))
        assert process.poll() is None, process.stdout.read()
        family = started[0].children(recursive=True)
        started.extend(family)
        ranks = [p for p in family if "RANK" in p.environ() and "RANK" not in p.parent().environ()]
        return process, sorted(ranks, key=lambda rank: rank.environ()["RANK"]), family

    yield running
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def wait_until_gone(processes):
    def gone(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(gone, processes)), seconds=30)


def assert_saved_at_its_last_step(folder, output):
    step = lines(folder / "trace.jsonl")[-1]["step"]
    assert output.count(f"stopped after step {step} ") == 1, output
    assert "Traceback" not in output
    assert (folder / f"checkpoints/step-{step:08d}").exists()


@pytest.mark.parametrize(
    ("number", "to", "processes"),
    [
        (signal.SIGINT, "group", 1),
        (signal.SIGTERM, "command", 2),
        (signal.SIGUSR1, "rank", 2),
        (signal.SIGTERM, "everyone", 2),
    ],
)
def test_a_signal_saves_at_one_step_and_exits_with_75(running, tmp_path, number, to, processes):
    process, ranks, family = running("--nproc", processes, "--workers", 1)
    if to == "group":
        os.killpg(process.pid, number)
    for target in {"command": [process], "rank": ranks[1:], "everyone": [process, *family]}.get(to, []):
        target.send_signal(number)
    assert_saved_at_its_last_step(tmp_path, finish(process, 75))
    wait_until_gone(family)


def test_a_time_limit_saves_and_exits_with_75(tmp_path):
    output = run(*TOY, "--preset", "long", "--out", tmp_path, "--time-limit", 1, status=75)
    assert_saved_at_its_last_step(tmp_path, output)


@pytest.mark.parametrize("victim", ["rank", "worker", "command"])
def test_a_death_ends_the_job_and_frees_the_folder(running, tmp_path, victim):
    process, ranks, family = running("--nproc", 2, "--workers", 1)
    {"rank": ranks[1], "worker": ranks[1].children()[0], "command": process}[victim].kill()
    output = finish(process, -signal.SIGKILL if victim == "command" else 1)
    assert victim == "command" or output.count("error: ") >= 1
    wait_until_gone(family)
    run(*TOY, "--preset", "long", "--out", tmp_path, "--stop-at", 2, status=75)


def test_a_second_job_in_a_folder_is_refused(running, tmp_path):
    process, _, _ = running()
    assert "another job is running" in run(*TOY, "--preset", "long", "--out", tmp_path, status=2)
    assert process.poll() is None


@pytest.mark.parametrize("flags", [["--unreadable-row", 5, "--workers", 1], ["--metric", "acuracy"]])
def test_bad_input_gets_one_message_and_no_traceback(tmp_path, flags):
    output = run(*TOY, "--out", tmp_path, "--nproc", 2, *flags, status=2)
    assert output.count("error: ") == 1
    assert "Traceback" not in output


@pytest.mark.parametrize("flags", [[], ["--micro-batches", 1]])
def test_out_of_memory_gives_the_command_that_goes_on(tmp_path, flags):
    output = run(*TOY, "--out", tmp_path / "my run", "--rows-that-fit", 11, *flags, status=1)
    assert "out of memory with 12 rows" in output
    assert "finished after step 15" in run(*shlex.split(output.splitlines()[-1]))


def test_torchrun_can_start_a_recipe_itself(tmp_path):
    assert "ranks: 2" in run(*TORCHRUN, 2, "-m", "toy.train", "--out", tmp_path)
    assert results(tmp_path)["step"] == 15


def test_the_same_command_finds_its_run_and_stale_variables_do_not_count(tmp_path):
    options = {"cwd": tmp_path, "env": {"RANK": "1", "WORLD_SIZE": "4"}}
    run(*TOY, "--stop-at", 4, status=75, **options)
    assert "resuming after step 4" in run(*TOY, **options)
    (folder,) = tmp_path.glob("runs/toy-demo-*")
    assert len(losses(folder)) == 15


def test_a_terminal_gets_a_bar_and_the_log_gets_lines(tmp_path):
    ours, theirs = pty.openpty()
    process = start(*TOY, "--out", tmp_path, stdout=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    finish(process)
    assert b"| 15/15 [" in shown and b"step/s, loss " in shown and b"rows/s" not in shown
    logged = (tmp_path / "train.log").read_text()
    assert "step 15/15  epoch 2  loss" in logged and "|" not in logged
