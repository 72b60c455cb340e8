"""How unlike two utterances sound at any pace: mel cepstral distortion after dynamic time warping."""

import math

import numpy as np
import scipy.fft
from scipy.spatial.distance import cdist

from recipes.tacotron2.audio import Floats

# The first coefficient is only the loudness, and those after these are mostly the pitch.
_KEPT = slice(1, 14)
_DECIBELS = 20 / math.log(10)


def distance(first: Floats, second: Floats) -> float:
    """Of two log-mel spectrograms: by how many decibels a band of their matched envelopes differs."""
    cepstra = (scipy.fft.dct(mel, norm="ortho")[:, _KEPT] for mel in (first, second))
    costs = cdist(*cepstra) * _DECIBELS / math.sqrt(first.shape[1])
    # A step across both counts twice, so that every path has the same weight and no shortcut pays.
    least = np.concatenate([[0.0], np.full(len(second), np.inf)])
    for row in costs:
        arriving, along = np.minimum(least[1:] + row, least[:-1] + 2 * row), row.cumsum()
        least[0], least[1:] = np.inf, along + np.minimum.accumulate(arriving - along)
    return float(least[-1] / (len(first) + len(second)))
