"""Each recipe from its data to its predictions, with a GPU's defaults and without a network."""

import importlib
import math
import struct

import pytest
import torch

from common.cli.options import parse_flags
from common.cli.rank import Job, call
from common.runtime import logs
from common.settings.recipes import recipe_of
from common.training.hardware import configure
from support import lines, losses, needs_cuda, on_ranks, results, run_command, weights_hash
from toy.encoder import colour_rows, tagged_rows, write_conll, write_csv
from toy.every_recipe import tiny
from toy.sentences import write_parallel

pytestmark = needs_cuda
STEPS = 6
SCORED = 3
CASES = {
    "bert": "",
    # The tiny flags mix images by draws on the CPU, so that no pass would be replayed.
    "imagenet": "--mixup 0 --cutmix 0 --model small-resnet --widths 8 16 --depth 2",
    "lm": "--layers 1",
    "lm --max-length 128": "--layers 1 --lora-rank 2",
    "mnist": "",
    "tacotron2": "",
    "tacotron2 --decoder durations": "--optimizer muon",
    "tagging": "",
    "translation": "--feed-forward 32",
}


def write_idx(path, *shape):
    values = bytes(number % 7 for number in range(math.prod(shape)))
    path.write_bytes(struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape) + values)
    return path


def score_few_rows(recipe, data):
    """Every kernel is slow on the simulated GPU. Returns further flags."""
    if recipe == "bert":
        write_csv(data / "dev.csv", colour_rows(SCORED, seed=1))
    if recipe == "tagging":
        for seed, split in enumerate(("dev", "test"), 1):
            write_conll(data / f"{split}.conll", tagged_rows(SCORED, seed))
    if recipe == "translation":
        for path in write_parallel(data, val=SCORED).glob("test*"):
            path.write_text("".join(path.read_text().splitlines(True)[:SCORED]))
    if recipe == "mnist":
        data.mkdir()
        for split, count in {"train": 40, "t10k": SCORED}.items():
            write_idx(data / f"{split}-images-idx3-ubyte", count, 8, 8)
            write_idx(data / f"{split}-labels-idx1-ubyte", count)
        return ["--data", data]
    return []


def input_for(recipe, folder):
    """What to predict from, and how many predictions that makes."""
    if recipe == "imagenet":
        return folder / "data/val", 9
    if recipe == "mnist":
        return write_idx(folder / "images", 3, 8, 8), 3
    # A voice of --text plain can say only the letters of its recordings, which are a to e.
    words = "bad cab\nace bed\ndad\n" if recipe == "tacotron2" else "red dog\nblue cat\ndog\n"
    (folder / "input.txt").write_text(words)
    return folder / "input.txt", 3


def train_and_predict(recipe, commands, world):
    """Returns the number of graphs' replays."""
    replay, replays = torch.cuda.CUDAGraph.replay, []
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
    configure(1, exact="--exact" in commands[0][0])
    logs.start(f"recipes.{recipe}", world.is_main)
    for flags, run, predicting in commands:
        assert run_command(recipe, [*flags, "--out", run], world) == bool(predicting)
        if predicting:
            package = f"recipes.{recipe}"
            settings = parse_flags(recipe_of(package).predict_settings, list(map(str, predicting)), "predict")
            job = Job(package, "predict", "predict", (run / "final",), settings, [])
            call(importlib.import_module(f"{package}.predict").predict, job, world)
    return len(replays)


MODES = ["", "--exact", "--shard", "--exact --shard"]


# mnist's network has no blocks, so it refuses --shard.
@pytest.mark.parametrize(
    ("case", "mode"), [(case, mode) for case in CASES for mode in (MODES[:2] if case == "mnist" else MODES)]
)
def test_a_recipe_trains_validates_stops_resumes_and_predicts_on_one_rank_and_on_two(case, mode, tmp_path):
    recipe, flags = tiny(case, tmp_path)
    flags += [*CASES[case].split(), *mode.split(), "--micro-batches", 2, "--max-steps", STEPS, "--workers", 0]
    flags += score_few_rows(recipe, tmp_path / "data")
    if case == "tacotron2" and "--shard" in mode:
        flags += ["--postnet", "text", "--blocks", 1]  # Without it, nor has this.
    source, count = input_for(recipe, tmp_path)
    first, second = tmp_path / "one-then-two", tmp_path / "two-then-one"

    def stopping(run):
        return [*flags, "--stop-at", 4], run, None

    def finishing(run, *more):
        predicting = ["--input", source, "--output", run.with_suffix(".jsonl"), "--workers", 0]
        predicting += ["--max-new-tokens", 4] * (recipe == "lm")
        return [*flags, *more], run, predicting

    [replays] = on_ranks(1, train_and_predict, recipe, [stopping(first)], on_gpus=True)
    on_ranks(2, train_and_predict, recipe, [stopping(second), finishing(first)], on_gpus=True)
    without_graphs = [finishing(second, "--no-cuda-graphs")]
    assert on_ranks(1, train_and_predict, recipe, without_graphs, on_gpus=True) == [0]
    is_eager = "--shard" in mode and case != "tacotron2"
    assert (replays == 0) == is_eager

    for run in (first, second):
        assert results(run)["step"] == STEPS and results(run)["eval"]["count"]
        output, log = run.with_suffix(".jsonl"), (run / "train.log").read_text()
        assert len(list(output.glob("*.wav")) if recipe == "tacotron2" else lines(output)) == count
        assert "cuda in " in log and "resuming after step 4" in log
        assert ("without CUDA graphs" in log) == is_eager
    assert losses(first) == pytest.approx(losses(second), rel=0.05)
    if "--exact" in mode:
        assert weights_hash(first) == weights_hash(second)
