"""Format 3 is a checkpoint without LoRA's frozen weights, whose digests every later release must find again.

Never write format-3/ anew. Its run was stopped after step 3, and expected.jsonl is the log without a stop.
"""

import shutil
from pathlib import Path

import pytest
from test_release_0_1 import STORED, flags_of

from support import lines, losses, train_recipe

HERE = Path(__file__).parent / "format-3"


def test_the_run_resumes_with_the_losses_of_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "data", "data")
    run = shutil.copytree(HERE / "run", tmp_path / "run")
    train_recipe("bert", [*flags_of("bert"), "--lr", 0.01, "--lora-rank", 2, "--out", run])
    # With their speeds, so these steps were not taken again.
    assert lines(run / "metrics.jsonl")[:3] == lines(HERE / "run/metrics.jsonl")
    assert losses(run) == pytest.approx([step["loss"] for step in lines(HERE / "expected.jsonl")], rel=1e-3)
