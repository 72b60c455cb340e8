"""Tacotron 2 (Shen et al., 2018): letters in, a log-mel spectrogram out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from recipes.tacotron2.alignment import Aligner, Alignment
from recipes.tacotron2.card import FIRST_LETTER, PAD, Card
from recipes.tacotron2.config import Layout
from recipes.tacotron2.data import Batch
from recipes.tacotron2.decoder import Decoder
from recipes.tacotron2.layers import Convolutions, Encoder
from recipes.tacotron2.text_postnet import TextPostnet
from recipes.tacotron2.voice import CENTRE, SPREAD, Utterance, Voice, within


class Prediction(NamedTuple):
    rough: Tensor
    """The frames before the post-net."""
    mels: Tensor
    stops: Tensor
    attention: Tensor
    """Rows by steps by letters."""
    alignment: Alignment | None = None
    """With --guide alignment, the durations that the attention should follow."""


class Tacotron2(Voice):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card, layout, bands = card, card.layout, card.audio.bands
        self.encoder = Encoder(FIRST_LETTER + len(card.alphabet), layout.encoder_width, layout.dropout)
        self.speakers = nn.Embedding(len(card.speakers), layout.encoder_width)
        self.decoder = Decoder(layout, bands)
        self.postnet = (
            TextPostnet(layout, bands) if layout.postnet == "text" else _paper_postnet(layout, bands)
        )
        nn.init.normal_(self.speakers.weight, std=0.3)
        self.aligner = Aligner(card) if layout.guide == "alignment" else None

    def forward(self, batch: Batch) -> Prediction:
        memory, is_letter, mels = self._encode(batch), batch.letters != PAD, (batch.mels - CENTRE) / SPREAD
        rough, stops, attention = self.decoder(memory, is_letter, mels)
        alignment = self.aligner(memory, batch.letters, mels, batch.frames) if self.aligner else None
        return Prediction(
            *self._refined(rough, batch.frames, attention, memory), stops.float(), attention, alignment
        )

    def speak(self, batch: Batch, max_seconds: float | None = None) -> list[Utterance]:
        rate, letters = self.card.layout.frames_per_step, (batch.letters != PAD).sum(1)
        most_frames = 2 * self.card.slowest_pace * letters
        if max_seconds:
            most_frames = torch.full_like(
                most_frames, math.ceil(max_seconds * self.card.audio.frames_per_second)
            )
        memory = self._encode(batch)
        rough, attention, steps, stopped = self.decoder.generate(
            memory, batch.letters != PAD, (most_frames / rate).ceil().long()
        )
        mels = self._refined(rough, steps * rate, attention, memory)[1].numpy(force=True)
        weights = attention.numpy(force=True)
        rows = enumerate(zip(steps.tolist(), letters.tolist(), stopped.tolist(), strict=True))
        return [
            Utterance(mels[i, : n * rate], weights[i, :n, :length], ended) for i, (n, length, ended) in rows
        ]

    def _encode(self, batch: Batch) -> Tensor:
        return self.encoder(batch.letters, batch.letters != PAD) + self.speakers(batch.speakers)[:, None]

    def _refined(
        self, rough: Tensor, frames: Tensor, attention: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_frame = within(frames, rough.shape[1])
        if isinstance(self.postnet, TextPostnet):
            fine = self.postnet(attention @ memory, is_frame)
        else:
            fine = rough + self.postnet(rough, is_frame)
        return rough.float() * SPREAD + CENTRE, fine.float() * SPREAD + CENTRE


def _paper_postnet(layout: Layout, bands: int) -> Convolutions:
    postnet = Convolutions(
        [bands, *[layout.postnet_width] * 4, bands], nn.Tanh(), layout.dropout, ends_linear=True
    )
    # It starts as no correction.
    nn.init.zeros_(postnet.norms[-1].get_parameter("weight"))
    return postnet
