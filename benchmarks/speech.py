"""Real mel frames a second, beside the usual arrangement. A small Tacotron 2 on LJSpeech's clips.

That is random batches padded to the longest, mels computed on every load, and a plain decoder loop. All
have the same model, rows a step and optimiser.
"""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.plain_decoder import PlainDecoder
from benchmarks.timed_run import settings_of, timed_steps
from benchmarks.turns import Length, compare
from common.speech.audio import log_mel
from common.speech.corpus import samples_of
from common.training.hardware import autocast
from common.training.optimizers import make_optimizer
from recipes.tacotron2.data import load_corpus
from recipes.tacotron2.model import Tacotron2
from recipes.tacotron2.model.voice import Batch, collate
from recipes.tacotron2.train import objective

SMALL = ["--preset", "paper", "--encoder-width", 128, "--attention-width", 64, "--location-filters", 16]
SMALL += ["--prenet-width", 64, "--decoder-width", 256, "--postnet-width", 64, "--frames-per-step", 4]
SMALL += ["--dropout", 0.1, "--mel-loss", "l1", "--guided-attention", 1, "--global-batch", 16]


def race(flags: Sequence[object], options: Sequence[str], length: Length) -> dict[str, float]:
    config = settings_of("tacotron2", flags)
    (card, speech, _), device = load_corpus(config), torch.device(config.device)

    def with_new_mel(row: int) -> Any:
        return *speech[row][:2], log_mel(samples_of(speech.clips[row].recording, card.audio), card.audio)

    def usual(load: Any, seed: int) -> float:
        model: Any = Tacotron2(card)
        model.decoder = PlainDecoder(model.decoder)
        optimizer, terms = make_optimizer(model.to(device), config), objective(model, config.guided_attention)
        generator, frames, began = np.random.default_rng(seed), 0, 0.0
        for step in range(length.warm_up + length.steps):
            if step == length.warm_up:
                frames, began = 0, time.perf_counter()
            batch = collate(
                list(map(load, generator.choice(len(speech), config.global_batch, replace=False)))
            )
            with autocast(device, config.precision):
                sums = terms.sums(model, Batch(*(part.to(device) for part in batch)))
            optimizer.zero_grad()
            torch.stack([total / terms.counts[name](batch) for name, total in sums.items()]).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip).item()
            optimizer.step()
            frames += int(batch.frames.sum())
        return frames / (time.perf_counter() - began)

    def ours(option: str, seed: int) -> float:
        trained_on, seconds = timed_steps("tacotron2", [*flags, *option.split(), "--seed", seed], length)
        return float(speech.clips.frames[trained_on].sum() / seconds)

    peers = {
        "the plain loop, mels on every load": partial(usual, with_new_mel),
        "the plain loop, cached mels": partial(usual, speech.__getitem__),
    }
    if device.type == "cuda":  # There, workers would hide the mels' cost.
        del peers["the plain loop, mels on every load"]
    return compare(
        peers | {f"ours {o}": partial(ours, o) for o in options}, length.rounds, "real frames a second"
    )


def main(data: Path) -> None:
    race([*SMALL, "--data", data / "tts/ljspeech-85", "--device", "cpu"], [""], Length(1, 10))
