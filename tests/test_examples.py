import re
from contextlib import suppress
from dataclasses import replace

import pytest

from common.files.digest import digest_file
from common.runtime.errors import Stopped
from common.training.hardware import configure
from examples import contrastive, layer_rates, mean_teacher
from examples.two_optimisers import main
from support import ROOT, TORCHRUN, lines, on_ranks, results, run, weights_hash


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


def run_example(main, settings, world):
    configure(settings.threads, settings.exact)
    with suppress(Stopped):
        main(settings, world)


@pytest.mark.parametrize(
    "example", [contrastive, layer_rates, mean_teacher], ids=lambda module: module.__name__
)
def test_a_short_example_learns_and_gives_the_same_bits_across_a_stop_and_world_sizes(example, tmp_path):
    whole, stopped = (replace(example.SETTINGS, out=tmp_path / name) for name in ("whole", "stopped"))
    on_ranks(1, run_example, example.main, whole)
    on_ranks(3, run_example, example.main, replace(stopped, stop_at=7))
    if example is contrastive:
        run(*TORCHRUN, 2, "-m", example.__name__, stopped.out)
        first, *_, last = (entry["metrics"]["found"] for entry in lines(whole.out / "metrics.jsonl"))
        assert last > 2 * first
    else:
        on_ranks(1, run_example, example.main, stopped)
        assert results(whole.out)["eval"]["accuracy"] > 0.85
    assert weights_hash(stopped.out) == weights_hash(whole.out)
    assert len((ROOT / example.__file__).read_text().splitlines()) < 80
