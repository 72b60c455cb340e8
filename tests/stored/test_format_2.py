"""Format 2 is a checkpoint in parts, which must open in every later release. Never write format-2/ anew.

Its run is that of release-0.1/'s bert command with --shard, on two ranks, stopped after step 3.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest
from test_release_0_1 import STORED, flags_of

from common.training.hardware import configure
from support import lines, losses, on_ranks, python_path, run, train_recipe

RUN = Path(__file__).parent / "format-2/run"


def train_sharded(folder, flags, world):
    os.chdir(folder)
    configure(None, exact=True)
    return train_recipe("bert", [*flags_of("bert"), "--shard", "--out", "run", *flags], world)


def test_the_run_resumes_with_the_losses_of_the_unsharded_release(tmp_path):
    shutil.copytree(STORED / "data", tmp_path / "data")
    resumed = shutil.copytree(RUN, tmp_path / "run")
    on_ranks(1, train_sharded, tmp_path, [])
    # With their speeds, so these steps were not taken again.
    assert lines(resumed / "metrics.jsonl")[:3] == lines(RUN / "metrics.jsonl")
    expected = [step["loss"] for step in lines(STORED / "expected/bert.jsonl")]
    assert losses(resumed) == pytest.approx(expected, rel=1e-2)


def test_release_0_1_refuses_it_by_name_and_does_not_take_it_for_damaged(released_code, tmp_path):
    script = f"""
from pathlib import Path
from common.training import checkpoints
checkpoints.load_newest(Path({str(RUN / "checkpoints")!r}))
"""
    words = [sys.executable, "-P", "-c", script]
    output = run(*words, cwd=tmp_path, env={"PYTHONPATH": python_path(released_code)}, status=1)
    assert "has format 2, which needs a newer samestep" in output
