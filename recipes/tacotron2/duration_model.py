"""The model driven by durations: each letter gets its frames, and all frames are decoded at once.

So it can neither skip nor babble. In training, the durations and the pitch come from the recording. In
speaking, they are predicted.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipes.tacotron2.alignment import Aligner, Alignment, path_of
from recipes.tacotron2.card import FIRST_LETTER, PAD, Card
from recipes.tacotron2.convnext import Blocks
from recipes.tacotron2.data import Batch
from recipes.tacotron2.pitch import Harmonics
from recipes.tacotron2.voice import CENTRE, SPREAD, Utterance, Voice, within

_USUAL_LOG_DURATION = 1.5


class Forecast(NamedTuple):
    """What the model predicts for a batch, and what it has found in the recordings to compare that with."""

    mels: Tensor
    log_durations: Tensor
    pitch: Tensor
    voicing_logits: Tensor
    alignment: Alignment
    true_pitch: Tensor
    true_voicing: Tensor


class TextEncoder(nn.Module):
    def __init__(self, symbols: int, depth: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, width)
        self.place = nn.Linear(3, width)
        self.blocks = Blocks(depth, width, 5, dropout)

    def forward(self, letters: Tensor) -> Tensor:
        is_letter = letters != PAD
        # The blocks see only a few words, while the melody falls over the whole sentence.
        place = _place(torch.arange(letters.shape[1], device=letters.device), is_letter.sum(1)[:, None], 10)
        return self.blocks(self.embedding(letters) + self.place(place), is_letter)


class DurationModel(Voice):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card, layout, bands = card, card.layout, card.audio.bands
        narrow, wide, depth = layout.encoder_width, layout.decoder_width, layout.blocks
        self.encoder = TextEncoder(FIRST_LETTER + len(card.alphabet), depth, narrow, layout.dropout)
        self.speakers = nn.Embedding(len(card.speakers), narrow)
        self.aligner = Aligner(card)
        self.prosody = Blocks(2, narrow, 11, layout.dropout)
        self.duration = nn.Linear(narrow, 1)
        self.to_melody = nn.Linear(narrow, narrow // 2)
        self.melody_place = nn.Linear(4, narrow // 2)
        self.melody = Blocks(2, narrow // 2, 15)
        self.pitch = nn.Linear(narrow // 2, 2)

        self.harmonics = Harmonics(card.audio)
        self.to_frames = nn.Linear(narrow, wide)
        self.conditions = nn.Linear(4 + 2 + bands, wide)
        self.decoder = Blocks(depth, wide, 7)
        self.spectrum = nn.Linear(wide, 2 * bands)
        nn.init.normal_(self.speakers.weight, std=0.3)
        for head in (self.duration, self.pitch, self.spectrum):
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)

    def forward(self, batch: Batch) -> Forecast:
        encoded, prosody, log_durations = self._read(batch)
        standard, is_frame = (batch.mels - CENTRE) / SPREAD, within(batch.frames, batch.mels.shape[1])
        alignment = self.aligner(encoded, batch.letters, standard, batch.frames)
        place = _place_in_letter(alignment.durations, alignment.path)
        truth = self.harmonics.track(batch.mels, is_frame)
        melody = self._melody(prosody, alignment.path, place, is_frame)
        mels = self._decode(encoded, alignment.path, place, is_frame, *truth)
        return Forecast(mels, log_durations, *melody, alignment, *truth)

    def speak(self, batch: Batch, max_seconds: float | None = None, pace: float = 1.0) -> list[Utterance]:
        """Uses only the batch's letters and speakers. A `pace` of 2 is twice as fast."""
        (encoded, prosody, log_durations), is_letter = self._read(batch), batch.letters != PAD
        # The cap keeps a model that has gone wrong from asking for hours of sound.
        wanted = log_durations.exp().clamp(max=5 * self.card.audio.frames_per_second) / pace
        durations = _rounded(wanted.clamp(min=1) * is_letter)
        frames = durations.sum(1)
        path = path_of(durations, int(frames.max()))
        place, is_frame = _place_in_letter(durations, path), within(frames, path.shape[1])
        pitch, voicing_logits = self._melody(prosody, path, place, is_frame)
        mels = self._decode(encoded, path, place, is_frame, pitch, voicing_logits.sigmoid())

        most = math.ceil(max_seconds * self.card.audio.frames_per_second) if max_seconds else path.shape[1]
        rows = zip(
            mels.numpy(force=True),
            path.numpy(force=True),
            frames.tolist(),
            is_letter.sum(1).tolist(),
            strict=True,
        )
        return [
            Utterance(mel[:n][:most], steps[:n, :letters][:most], n <= most)
            for mel, steps, n, letters in rows
        ]

    def _read(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """For each letter: what it sounds like, how it is spoken here, and the logarithm of its frames."""
        encoded = self.encoder(batch.letters) + self.speakers(batch.speakers)[:, None]
        prosody = self.prosody(encoded, batch.letters != PAD)
        return encoded, prosody, self.duration(prosody)[..., 0].float() + _USUAL_LOG_DURATION

    def _melody(
        self, prosody: Tensor, path: Tensor, place: Tensor, is_frame: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden = self.melody(path @ self.to_melody(prosody) + self.melody_place(place), is_frame)
        pitch, voicing_logits = self.pitch(hidden).float().unbind(2)
        return pitch, voicing_logits

    def _decode(
        self, encoded: Tensor, path: Tensor, place: Tensor, is_frame: Tensor, pitch: Tensor, voicing: Tensor
    ) -> Tensor:
        stripes = self.harmonics(pitch) * voicing[..., None]
        conditions = torch.cat([place, torch.stack([pitch * voicing, voicing], 2), stripes], 2)
        hidden = self.decoder(path @ self.to_frames(encoded) + self.conditions(conditions), is_frame)
        envelope, depth = self.spectrum(hidden).float().chunk(2, 2)
        return CENTRE + SPREAD * envelope + (0.5 + depth) * stripes


def _place(index: Tensor, length: Tensor, reach: float) -> Tensor:
    """Where a position lies in its span: as a share of it, and how near to either end."""
    index, length = torch.broadcast_tensors(index + 0.5, length)
    left = (length - index).clamp(min=0)
    return torch.stack([index / (index + left), (-index / reach).exp(), (-left / reach).exp()], -1)


def _place_in_letter(durations: Tensor, path: Tensor) -> Tensor:
    letter, frame = path.argmax(2), torch.arange(path.shape[1], device=path.device)
    length, end = durations.gather(1, letter), durations.cumsum(1).gather(1, letter)
    log_length = length.clamp(min=1).log() - _USUAL_LOG_DURATION
    return torch.cat([_place(frame - (end - length), length, 3), log_length[..., None]], 2)


def _rounded(durations: Tensor) -> Tensor:
    """Rounds where the letters end and not how long they last, so that the errors don't add up."""
    ends = ((durations * 256).long().cumsum(1) + 128) // 256
    return functional.pad(ends, (1, 0)).diff()
