"""The promises on a GPU. With two, the runs also go through NCCL."""

import sys

import pytest
import torch

from support import losses, needs_cuda, results, run, weights_hash

pytestmark = [needs_cuda, pytest.mark.xdist_group("cuda")]


def train(out, *flags, status=0):
    command = [sys.executable, "-m", "toy.train", "--device", "cuda", "--out", out, *flags]
    assert "; cuda in " in run(*command, gpu=True, status=status)
    return out


def most_gpus():
    return ["--launcher", "torchrun", "--nproc", min(2, torch.cuda.device_count())]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_exact_holds_across_a_stop_and_launchers(tmp_path, precision):
    flags = ["--exact", "--micro-batches", 4, "--precision", precision]
    train(tmp_path / "stopped", *flags, *most_gpus(), "--stop-at", 7, status=75)
    assert weights_hash(train(tmp_path / "stopped", *flags)) == weights_hash(
        train(tmp_path / "whole", *flags)
    )


def test_ddp_with_workers_gives_the_single_processs_losses(tmp_path):
    alone = train(tmp_path / "alone", "--micro-batches", 4)
    spread = train(tmp_path / "spread", "--micro-batches", 4, "--workers", 2, *most_gpus())
    assert losses(spread) == pytest.approx(losses(alone), abs=1e-3)
    assert results(spread)["eval"]["count"] == 53
