"""Every recording's spectrogram, computed once into a memory-mapped cache."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile

from common.files.cache import cached
from common.files.digest import digest_file, file_stamps
from common.files.ragged import Ragged, write_ragged
from common.files.source import digest_source
from common.files.threads import map_in_threads
from common.runtime.errors import InputError
from common.runtime.waiting import counted
from recipes.tacotron2.audio import Floats, mel_filters, mel_of_file
from recipes.tacotron2.config import Audio

log = logging.getLogger(__name__)


def cached_mels(paths: Sequence[Path], audio: Audio, cache_dir: Path | None) -> tuple[Ragged, list[str]]:
    """Each recording's log-mel spectrogram, and its file's digest, which identifies it wherever it lies."""
    mel_filters(audio)  # Refuses impossible settings before any file is read.
    digests = _digests(paths, cache_dir)
    key = [digest_source(__name__), audio, digests]
    folder = cached(cache_dir, "mels", key, lambda empty: _build(empty, paths, audio))
    return Ragged(folder / "mels"), digests


def _digests(paths: Sequence[Path], cache_dir: Path | None) -> list[str]:
    """Remembered by path and date, or every rank would read all recordings at every start."""

    def build(folder: Path) -> None:
        digests = list(counted(map_in_threads(digest_file, paths), "taking checksums", len(paths), "files"))
        (folder / "digests.json").write_text(json.dumps(digests))

    return json.loads(
        (cached(cache_dir, "recordings", file_stamps(paths), build) / "digests.json").read_text()
    )


def _build(folder: Path, paths: Sequence[Path], audio: Audio) -> None:
    log.info("computing the spectrograms of %d recordings, once", len(paths))
    faults = []

    def compute(path: Path) -> Floats | InputError:
        try:
            return mel_of_file(path, audio)
        except InputError as fault:
            return fault

    def mels() -> Iterator[Floats]:
        # Faults are collected, so that one message names all bad recordings.
        for outcome in counted(map_in_threads(compute, paths), "computing spectrograms", len(paths), "files"):
            if isinstance(outcome, InputError):
                faults.append(str(outcome))
            else:
                yield outcome

    write_ragged(folder / "mels", mels(), np.float32)
    if faults:
        raise InputError(
            "\n".join([*faults[:20], f"Unusable recordings: {len(faults)}. Take them off the list."])
        )
    _warn_of_low_rates(paths, audio)


def _warn_of_low_rates(paths: Sequence[Path], audio: Audio) -> None:
    rates = map_in_threads(lambda path: soundfile.info(path).samplerate, paths)
    if low := [rate for rate in rates if rate < 2 * audio.highest_hz]:
        log.warning(
            "%d of %d recordings are sampled at as little as %d Hz, so the upper mel bands stay empty."
            " --sample-rate %d --highest-hz %d fits them.",
            len(low),
            len(paths),
            min(low),
            min(low),
            min(low) // 2,
        )
