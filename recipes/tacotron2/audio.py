"""Sound files, and the log-mel spectrogram that the usual vocoders expect."""

import io
import re
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy.fft
import scipy.sparse
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank

from common.runtime.errors import InputError
from recipes.tacotron2.config import Audio

Floats = NDArray[np.float32]

LONGEST_SECONDS = 600
FLOOR = 1e-5
_SILENT_PEAK = 1e-4


def read_sound(path: Path, sample_rate: int) -> Floats:
    """A file's samples between -1 and 1, mixed to mono and resampled. Refuses a silent or damaged one."""
    try:
        with soundfile.SoundFile(path) as file:
            if (seconds := file.frames / file.samplerate) > LONGEST_SECONDS:
                raise InputError(
                    f"{path} lasts {seconds:.0f} s, over {LONGEST_SECONDS}. Cut it into sentences."
                )
            channels, rate = file.read(dtype="float32", always_2d=True), file.samplerate
            # libsndfile reads what there is of a WAV file, and only makes a note of the rest.
            is_cut = re.search(r"^data : (?!4294967295|21474)\d+ \(should be", file.extra_info, re.MULTILINE)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path} is not readable as sound: {error.error_string}") from None
    if not len(channels) or is_cut:
        raise InputError(f"{path} is {'cut short' if is_cut else 'empty'}")
    if not (peak := np.abs(channels).max()) < 4:
        raise InputError(f"{path} has samples of {peak:g}, where full scale is 1")
    samples = channels.mean(axis=1)
    if np.ptp(samples) < 2 * _SILENT_PEAK:
        cancels = np.ptp(channels, axis=0).max() > 10 * _SILENT_PEAK
        raise InputError(f"{path} " + ("has channels that cancel each other" if cancels else "is silent"))
    return samples if rate == sample_rate else soxr.resample(samples, rate, sample_rate)


def trimmed(samples: Floats, audio: Audio) -> Floats:
    """Without the leading and trailing frames that are `audio.trim_db` quieter than the loudest."""
    power = np.square(_frames(samples, audio, "constant")).mean(axis=1)
    loud = np.flatnonzero(power >= power.max() / 10 ** min(audio.trim_db / 10, 30))
    return samples[loud[0] * audio.hop : (loud[-1] + 1) * audio.hop] if audio.trim_db else samples


def log_mel(samples: Floats, audio: Audio) -> Floats:
    """Frames by bands: the natural logarithm of magnitudes, through Slaney's filters."""
    window = np.hanning(audio.fft + 1)[:-1].astype(np.float32)
    magnitudes = np.abs(scipy.fft.rfft(_frames(samples, audio, "reflect") * window))
    return np.log(np.maximum(mel_filters(audio) @ magnitudes.T, FLOOR)).T


def mel_of_file(path: Path, audio: Audio) -> Floats:
    """The log-mel spectrogram of a sound file, after trimming its silence."""
    samples = read_sound(path, audio.sample_rate)
    if len(samples) < audio.fft:
        raise InputError(f"{path} lasts only {1000 * len(samples) / audio.sample_rate:.0f} ms")
    return log_mel(trimmed(samples, audio), audio)


@cache
def mel_filters(audio: Audio) -> Any:
    """Sparse, which is faster, and adds in one order whatever the threads."""
    with warnings.catch_warnings(action="ignore"):
        limits = audio.lowest_hz, audio.highest_hz, audio.sample_rate
        filters = mel_filter_bank(audio.fft // 2 + 1, audio.bands, *limits, norm="slaney", mel_scale="slaney")
    if not filters.any(axis=0).all():
        raise InputError(f"--fft {audio.fft} is too coarse for --bands {audio.bands}: some would be empty")
    return scipy.sparse.csr_array(filters.T.astype(np.float32))


def as_wav(samples: Floats, sample_rate: int) -> bytes:
    """A 16-bit WAV file, scaled down if it would clip."""
    file = io.BytesIO()
    soundfile.write(file, samples / max(1, np.abs(samples).max() / 0.99), sample_rate, "PCM_16", format="WAV")
    return file.getvalue()


def _frames(samples: Floats, audio: Audio, padding: Any) -> Floats:
    return sliding_window_view(np.pad(samples, audio.fft // 2, padding), audio.fft)[:: audio.hop]
