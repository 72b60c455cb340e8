"""Tacotron 2 (Shen et al., 2018): letters in, a log-mel spectrogram out."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from common.runtime.errors import InputError
from common.settings import flag
from common.training.exports import read_weights, save_weights
from recipes.tacotron2.card import FIRST_LETTER, PAD, Card
from recipes.tacotron2.data import Batch
from recipes.tacotron2.decoder import Decoder
from recipes.tacotron2.layers import Convolutions, Encoder

# Speech has about these log-mels. The layers learn faster on values near 0 and 1.
_CENTRE, SPREAD = -5.0, 2.5


class Prediction(NamedTuple):
    rough: Tensor
    """The frames before the post-net."""
    mels: Tensor
    stops: Tensor
    attention: Tensor
    """Rows by steps by letters."""


class Utterance(NamedTuple):
    mel: NDArray[np.float32]
    attention: NDArray[np.float32]
    stopped: bool
    """By itself, and not at the length cap."""


class Tacotron2(nn.Module):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card, layout, bands = card, card.layout, card.audio.bands
        self.encoder = Encoder(FIRST_LETTER + len(card.alphabet), layout.encoder_width, layout.dropout)
        self.speakers = nn.Embedding(len(card.speakers), layout.encoder_width)
        self.decoder = Decoder(layout, bands)
        widths = [bands, *[layout.postnet_width] * 4, bands]
        self.postnet = Convolutions(widths, nn.Tanh(), layout.dropout, ends_linear=True)
        # The post-net starts as no correction.
        nn.init.zeros_(self.postnet.norms[-1].get_parameter("weight"))
        nn.init.normal_(self.speakers.weight, std=0.3)

    def forward(self, batch: Batch) -> Prediction:
        memory = self._encode(batch)
        rough, stops, attention = self.decoder(memory, batch.letters != PAD, (batch.mels - _CENTRE) / SPREAD)
        return Prediction(*self._refined(rough, batch.frames), stops.float(), attention)

    def speak(self, batch: Batch, max_seconds: float | None = None) -> list[Utterance]:
        """Uses only the batch's letters and speakers."""
        rate, letters = self.card.layout.frames_per_step, (batch.letters != PAD).sum(1)
        most_frames = 2 * self.card.slowest_pace * letters
        if max_seconds:
            most_frames = torch.full_like(
                most_frames, math.ceil(max_seconds * self.card.audio.frames_per_second)
            )
        rough, attention, steps, stopped = self.decoder.generate(
            self._encode(batch), batch.letters != PAD, (most_frames / rate).ceil().long()
        )
        mels, weights = self._refined(rough, steps * rate)[1].numpy(force=True), attention.numpy(force=True)
        rows = enumerate(zip(steps.tolist(), letters.tolist(), stopped.tolist(), strict=True))
        return [
            Utterance(mels[i, : n * rate], weights[i, :n, :length], ended) for i, (n, length, ended) in rows
        ]

    def _encode(self, batch: Batch) -> Tensor:
        return self.encoder(batch.letters, batch.letters != PAD) + self.speakers(batch.speakers)[:, None]

    def _refined(self, rough: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        fine = rough + self.postnet(rough, within(frames, rough.shape[1]))
        return rough.float() * SPREAD + _CENTRE, fine.float() * SPREAD + _CENTRE

    def save(self, folder: Path) -> None:
        save_weights(self, folder)
        self.card.save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        model = cls(Card.load(folder))
        model.adopt(folder)
        return model

    def adopt(self, folder: Path) -> None:
        """Takes a saved model's weights. Letters and speakers go by name, and new ones start afresh."""
        theirs, weights = Card.load(folder), read_weights(folder)
        before, now = (asdict(card.audio) | asdict(card.layout) for card in (theirs, self.card))
        if changed := [
            name for name in now if before[name] != now[name] and name not in ("dropout", "trim_db")
        ]:
            needed = " ".join(f"{flag(name)} {before[name]}" for name in changed)
            raise InputError(f"--init-from: {folder} needs {needed}")
        marks = ["padding", "end"]
        tables = {
            "encoder.embedding.weight": ([*marks, *theirs.alphabet], [*marks, *self.card.alphabet]),
            "speakers.weight": (theirs.speakers, self.card.speakers),
        }
        try:
            # A new voice starts in the middle of the known ones.
            self.speakers.weight.detach().copy_(weights["speakers.weight"].mean(0))
            for table, (old, new) in tables.items():
                rows = zip(new, self.get_parameter(table).detach(), strict=True)
                weights[table] = torch.stack(
                    [weights[table][old.index(n)] if n in old else row for n, row in rows]
                )
            self.load_state_dict(weights)
        except (KeyError, IndexError, RuntimeError) as error:
            raise InputError(f"the weights in {folder} don't fit its voice.json: {error}") from None


def within(lengths: Tensor, size: int) -> Tensor:
    """Rows by positions: true where there is no padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]
