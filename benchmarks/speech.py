"""Real mel frames a second, beside the usual arrangement: `python -m benchmarks.speech LJSPEECH [flags]`.

That is random batches padded to the longest, mels computed on every load, and a plain decoder loop. Both
have the same model, rows a step and optimiser, on one thread. Flags go to the laptop preset.
"""

import sys
import time
from typing import Any

import numpy as np
import torch

from benchmarks.plain_decoder import PlainDecoder
from benchmarks.timed_run import timed_steps
from benchmarks.turns import compare
from common.cli.options import training_settings
from common.training.optimizers import make_optimizer
from recipes.tacotron2.audio import mel_of_file
from recipes.tacotron2.data import collate, load_corpus
from recipes.tacotron2.lists import find_lists, read_list
from recipes.tacotron2.model import Tacotron2
from recipes.tacotron2.train import objective

WARM_UP, STEPS, ROUNDS = 1, 5, 3
FLAGS = ["--preset", "laptop", "--data", *sys.argv[1:]]


def usual(seed: int) -> float:
    model: Any = Tacotron2(card)
    model.decoder = PlainDecoder(model.decoder)
    optimizer, terms = make_optimizer(model, config), objective(card, config.guided_attention)
    generator, frames, began = np.random.default_rng(seed), 0, 0.0
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            frames, began = 0, time.perf_counter()
        rows = generator.choice(len(speech), config.global_batch, replace=False)
        batch = collate(
            [(*speech[row][:2], mel_of_file(paths[speech.labels[row][0]], card.audio)) for row in rows]
        )
        optimizer.zero_grad()
        torch.stack(
            [total / terms.counts[name](batch) for name, total in terms.sums(model, batch).items()]
        ).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip)
        optimizer.step()
        frames += int(batch.frames.sum())
    return frames / (time.perf_counter() - began)


def ours(seed: int) -> float:
    trained_on, seconds = timed_steps("tacotron2", [*FLAGS, "--seed", str(seed)], WARM_UP, STEPS)
    return float(speech.frames[trained_on].sum() / seconds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    config: Any = training_settings("recipes.tacotron2", FLAGS)
    card, speech, _ = load_corpus(config)
    paths = {entry.path.name: entry.path for entry in read_list(find_lists(config.data)[0] or config.data)}
    compare({"the usual arrangement": usual, "ours": ours}, ROUNDS, "real frames a second")
