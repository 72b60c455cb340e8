"""Every recording's spectrogram, computed once into a memory-mapped cache."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from common.files.cache import cached
from common.files.digest import digest_file
from common.files.ragged import Ragged, write_ragged
from common.files.source import digest_source
from common.files.threads import map_in_threads
from common.runtime.errors import InputError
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
        digests = list(map_in_threads(digest_file, paths))
        (folder / "digests.json").write_text(json.dumps(digests))

    statuses = ((os.fsencode(path.absolute()), path.stat()) for path in paths)
    dates = [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses]
    return json.loads((cached(cache_dir, "recordings", dates, build) / "digests.json").read_text())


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
        for outcome in map_in_threads(compute, paths):
            if isinstance(outcome, InputError):
                faults.append(str(outcome))
            else:
                yield outcome

    write_ragged(folder / "mels", mels(), np.float32)
    if faults:
        raise InputError(
            "\n".join([*faults[:20], f"Unusable recordings: {len(faults)}. Take them off the list."])
        )
