"""Scores of speech: its distance from a recording, its alignment, and the words that Whisper mishears."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import scipy.fft
import soxr
import torch
from scipy.spatial.distance import cdist

from common.runtime import InputError
from common.speech.audio import Floats
from common.speech.text import ARPABET, Spelling
from common.speech.vocoder import Vocoder
from common.speech.whisper import LONGEST_SECONDS, RATE, Whisper, text_of

# Thai, Chinese and Japanese have no spaces, so each character counts as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")


def distance(first: Floats, second: Floats) -> float:
    """Mel cepstral distortion after dynamic time warping, in decibels: how unlike two log-mels sound."""
    # The first coefficient is only the loudness, and those after the 13 that follow are mostly the pitch.
    cepstra = (scipy.fft.dct(mel, norm="ortho")[:, 1:14] for mel in (first, second))
    costs = cdist(*cepstra) * (20 / math.log(10)) / math.sqrt(first.shape[1])
    # A step across both counts twice, so that every path has the same weight and no shortcut pays.
    least = np.concatenate([[0.0], np.full(len(second), np.inf)])
    for row in costs:
        arriving, along = np.minimum(least[1:] + row, least[:-1] + 2 * row), row.cumsum()
        least[0], least[1:] = np.inf, along + np.minimum.accumulate(arriving - along)
    return float(least[-1] / (len(first) + len(second)))


def alignment_score(attention: Floats) -> float:
    """From 0 to 1, of steps by letters. Attention that is blurred, skips text or goes back scores low."""
    peaks = attention.argmax(1)
    # A step may cover several letters, so a peak's neighbours count as its own.
    near = np.abs(np.arange(attention.shape[1]) - peaks[:, None]) <= 1
    sharp, covered = (attention * near).sum(1).mean(), near.any(0).mean()
    onwards = (peaks >= np.maximum.accumulate(peaks) - 1).mean()
    return float(sharp * covered * onwards)


class Judge:
    """Whisper, as a listener to a voice that reads by `spelling`."""

    def __init__(self, source: str, spelling: Spelling, vocoder: Vocoder, device: torch.device) -> None:
        if spelling.mode == "ipa":
            raise InputError("--judge compares words, but this voice's transcripts are phonemes")
        self._whisper = Whisper(source, "--judge", device)
        self._language, self.vocoder = spelling.tongue, vocoder

    def hear(self, sound: Floats) -> str:
        """The words in a sound of any length, at the vocoder's sample rate."""
        sound, size = soxr.resample(sound, self.vocoder.audio.sample_rate, RATE), LONGEST_SECONDS * RATE
        windows = [sound[first : first + size] for first in range(0, len(sound), size)]
        return " ".join(map(text_of, self._whisper.hear(windows, self._language)))

    def errors(self, heard: str, said: str) -> dict[str, int]:
        """The words to change, add or drop to make the heard text the said one, and that one's words."""
        if ARPABET.search(said):
            raise InputError(f"--judge compares words, but {said!r} has phonemes")
        wanted = words_of(said, self._language)
        return {"errors": edits(words_of(heard, self._language), wanted), "words": len(wanted)}


def words_of(text: str, language: str | None) -> list[str]:
    """Without what can't be heard: case, punctuation, and in English how a number is written."""
    letters = re.sub("['\u2019]", "", Spelling("english" if language == "en" else "plain")(text))
    return _WORD.findall("".join(" " if unicodedata.category(sign)[0] in "PS" else sign for sign in letters))


def edits(heard: Sequence[str], said: Sequence[str]) -> int:
    """Levenshtein's distance."""
    row = list(range(len(said) + 1))
    for done, word in enumerate(heard, 1):
        above, row = row, [done]
        for place, wanted in enumerate(said):
            row.append(min(above[place] + (word != wanted), above[place + 1] + 1, row[-1] + 1))
    return row[-1]
