import re

import pytest

from common.files.digest import digest_file
from examples.two_optimisers import main
from support import ROOT, TORCHRUN, on_ranks, run


def test_plain_ddp_gives_one_score_on_one_and_three_processes():
    outputs = [run(*TORCHRUN, size, ROOT / "examples/plain_ddp.py") for size in (1, 3)]
    alone, spread = (float(re.search(r"test loss (\S+) on 297 rows", output)[1]) for output in outputs)
    assert alone == pytest.approx(spread, abs=1e-4) and alone < 0.6


def test_two_optimisers_give_the_same_bits_on_any_size_and_across_a_stop(tmp_path):
    on_ranks(1, main, tmp_path / "alone", 35)
    for size, steps in [(3, 31), (2, 35)]:
        on_ranks(size, main, tmp_path / "spread", steps)
    alone, spread, earlier = (
        digest_file(tmp_path / folder / f"step-{step:08d}/tensors.safetensors")
        for folder, step in [("alone", 35), ("spread", 35), ("spread", 31)]
    )
    assert alone == spread != earlier
