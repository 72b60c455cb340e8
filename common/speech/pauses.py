"""Cuts a recording of any length into clips, at its pauses."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

from common.runtime import InputError
from common.speech.audio import Floats

# Lengths are in frames of a hundredth of a second.
_FRAMES_A_SECOND = 100
# The closure before a "p" or a "t" is silent too, but shorter than this.
_SHORTEST_PAUSE = 15
_LONG_PAUSE = 100
_SHORTEST_WORD = 12
# Whisper mishears a lone word more often than one in a phrase.
_GOOD_CLIP = 150
_MARGIN = 12
_PADDING_DB = -95


class Span(NamedTuple):
    start: float
    """In seconds."""
    end: float
    is_broken: bool
    """Whether it starts or ends where there is no pause."""


def cut_file(path: Path, max_seconds: float) -> list[Span]:
    """Reads a minute at a time, so a recording of many hours fits in memory."""
    try:
        with soundfile.SoundFile(path) as file:
            rate, levels = file.samplerate, [np.zeros(0, np.float32)]
            size = max(2, rate // _FRAMES_A_SECOND)
            while len(block := file.read(6000 * size, dtype="float32", always_2d=True)):
                levels.append(_levels(block.mean(1), size))
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{path} is not readable as sound: {error.error_string} Convert other formats, such as m4a or a"
            " video, with `ffmpeg -i FILE recording.wav`."
        ) from None
    if not np.isfinite(whole := np.concatenate(levels)).all():
        raise InputError(f"{path} has samples that are no numbers")
    if not (spans := _cut(whole, size / rate, max_seconds)):
        raise InputError(f"{path} has no speech: nothing in it is much louder than the rest")
    return spans


def cut_samples(samples: Floats, rate: int, max_seconds: float) -> list[Span]:
    size = rate // _FRAMES_A_SECOND
    return _cut(_levels(samples, size), size / rate, max_seconds)


def _levels(samples: Floats, size: int) -> Floats:
    """Each frame's decibels. Its variance leaves out a constant offset, and most of a rumble."""
    frames = samples[: len(samples) // size * size].reshape(-1, size)
    return 10 * np.log10(frames.var(1) + 1e-10)


def _cut(levels: Floats, frame_seconds: float, max_seconds: float) -> list[Span]:
    """Cuts at each long pause, and then at the longest pause of each part that is still too long."""
    if len(levels) < _SHORTEST_WORD:
        return []
    # An editor's padding is quieter than the room, so it counts as the noise only where there is no other.
    noise = np.quantile(some, 0.05) if (some := levels[levels > _PADDING_DB]).size else 0
    if levels.max() <= noise + 10:
        noise = np.quantile(levels, 0.05)
    if not (above := levels[levels > noise + 10]).size:
        return []
    is_loud = levels > max(np.quantile(above, 0.9) - 35, noise + 6)
    starts, ends = np.flatnonzero(np.diff(is_loud, prepend=False, append=False)).reshape(-1, 2).T
    is_pause = starts[1:] - ends[:-1] >= _SHORTEST_PAUSE
    pauses = np.stack([ends[:-1][is_pause], starts[1:][is_pause]], 1)

    most, spans = int(max_seconds / frame_seconds) - 2 * _MARGIN, []
    # Each part has its sound's first frame and end, and the silence that is its own before and after them.
    waiting = [(int(starts[0]), int(ends[-1]), int(starts[0]), len(levels) - int(ends[-1]))]
    breaks: set[int] = set()
    while waiting:
        start, end, before, after = waiting.pop()
        inside = pauses[slice(*np.searchsorted(pauses[:, 0], [start, end]))]
        lengths = inside[:, 1] - inside[:, 0]
        if end - start <= most and not (lengths >= _LONG_PAUSE).any():
            if is_loud[start:end].sum() >= _SHORTEST_WORD:  # Anything shorter is a click.
                first, last = start - min(before, _MARGIN), end + min(after, _MARGIN)
                spans.append(Span(first * frame_seconds, last * frame_seconds, bool({start, end} & breaks)))
            continue
        if len(inside):
            shorter_side = np.minimum(inside[:, 0] - start, end - inside[:, 1])
            worth = np.where(
                lengths >= _LONG_PAUSE, np.inf, lengths * np.minimum(shorter_side / _GOOD_CLIP, 1)
            )
            left, right = inside[worth.argmax()].tolist()
        else:
            near = sliding_window_view(levels[start + most // 4 : min(start + most, end - most // 4)], 5)
            left = right = start + most // 4 + int(near.mean(1).argmin()) + 2
            breaks.add(left)
        half = (right - left) // 2
        waiting += [(right, end, half, after), (start, left, before, half)]
    return spans
