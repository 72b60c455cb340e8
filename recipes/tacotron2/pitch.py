"""A voice's pitch, read from its mels, and the stripes that a pitch draws into them.

The harmonics' stripes are what a small network blurs first, since they move with a pitch that the text does
not determine. Given the pitch, they can be computed instead of learnt.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from recipes.tacotron2.audio import mel_filters
from recipes.tacotron2.config import Audio

MIDDLE_HZ = 200
"""A pitch is measured in octaves from here."""
_STEPS_AN_OCTAVE, _STEPS_EACH_WAY = 96, 144  # From 71 to 566 Hz.
# Higher bands are too wide to show single harmonics of most voices.
_TRACKED_HZ = 2000
# The correlation between a frame's stripes and the best pitch's, from noise to a clear voice.
_NOISE, _CLEAR = 0.45, 0.65


class Harmonics(nn.Module):
    """It has nothing to learn."""

    stripes: Tensor
    ripple: Tensor
    patterns: Tensor

    def __init__(self, audio: Audio) -> None:
        super().__init__()
        octaves = np.arange(-_STEPS_EACH_WAY, _STEPS_EACH_WAY + 1) / _STEPS_AN_OCTAVE
        pitches = MIDDLE_HZ * 2 ** octaves[:, None] * audio.fft / audio.sample_rate
        bins, filters = np.arange(audio.fft // 2 + 1), mel_filters(audio)
        # Each FFT bin hears its nearest harmonic through the Hann window's response.
        away = bins - pitches * np.maximum(np.round(bins / pitches), 1)
        combs = np.abs(np.sinc(away) + (np.sinc(away - 1) + np.sinc(away + 1)) / 2)
        relative = (filters @ combs.T).T / (filters @ np.ones(len(bins))) / combs.mean(1, keepdims=True)
        stripes = np.log(relative + 0.05)

        # Taking each band's neighbours away from it removes the vowel's shape, and leaves the stripes.
        bands = np.arange(audio.bands)
        neighbours = np.exp(-(((bands[:, None] - bands) / 2.5) ** 2) / 2)
        centres = (filters @ bins) / filters.sum(1) * audio.sample_rate / audio.fft
        ripple = (np.eye(audio.bands) - neighbours / neighbours.sum(0)) * (centres < _TRACKED_HZ)
        patterns = np.einsum("pb,bc->pc", stripes, ripple)
        patterns /= np.linalg.norm(patterns, axis=1, keepdims=True) + 1e-9
        for name, table in {"stripes": stripes, "ripple": ripple, "patterns": patterns}.items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32), persistent=False)

    def forward(self, pitch: Tensor) -> Tensor:
        """For each pitch, what its harmonics add to each band's logarithm."""
        step = (pitch.float() * _STEPS_AN_OCTAVE).round().long().clamp(-_STEPS_EACH_WAY, _STEPS_EACH_WAY)
        return self.stripes[step + _STEPS_EACH_WAY]

    def track(self, mels: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor]:
        """For rows by frames: the pitch whose stripes fit best, and from 0 to 1 how clearly they show."""
        with torch.autocast(mels.device.type, enabled=False):
            fits = functional.normalize(mels @ self.ripple, dim=2, eps=1) @ self.patterns.T
        fit, step = fits.max(2)
        voicing = ((fit - _NOISE) / (_CLEAR - _NOISE)).clamp(0, 1) * is_real
        return (step - _STEPS_EACH_WAY) / _STEPS_AN_OCTAVE, voicing
