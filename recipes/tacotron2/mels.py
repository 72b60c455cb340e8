"""Every recording's spectrogram, computed once into a memory-mapped cache."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from common.data.machine import allowed_cores
from common.errors import InputError
from common.files.cache import cached
from common.files.digest import digest_file
from common.files.ragged import Ragged, write_ragged
from recipes.tacotron2.audio import Floats, mel_filters, mel_of_file
from recipes.tacotron2.config import Audio

log = logging.getLogger(__name__)

_CHUNK = 256


def cached_mels(paths: Sequence[Path], audio: Audio, cache_dir: Path | None) -> tuple[Ragged, list[str]]:
    """Also returns the digest of each file, by which a run knows it wherever it lies."""
    mel_filters(audio)
    dates = [
        (
            os.fsencode(path.absolute()),
            (status := path.stat()).st_size,
            status.st_mtime_ns,
            status.st_ctime_ns,
        )
        for path in paths
    ]
    key = [digest_file(Path(__file__).with_name("audio.py")), audio, dates]
    folder = cached(cache_dir, "mels", key, lambda empty: _build(empty, paths, audio))
    return Ragged(folder / "mels"), json.loads((folder / "digests.json").read_text())


def _build(folder: Path, paths: Sequence[Path], audio: Audio) -> None:
    log.info("computing the spectrograms of %d recordings, once", len(paths))
    digests, faults = [], []

    def compute(path: Path) -> tuple[Floats, str] | InputError:
        try:
            return mel_of_file(path, audio), digest_file(path)
        except InputError as fault:
            return fault

    def mels() -> Iterator[Floats]:
        # Threads do: decoding, resampling and the FFT all let go of the interpreter's lock.
        with ThreadPoolExecutor(allowed_cores()) as threads:
            for first in range(0, len(paths), _CHUNK):
                for outcome in threads.map(compute, paths[first : first + _CHUNK]):
                    if isinstance(outcome, InputError):
                        faults.append(str(outcome))
                    else:
                        digests.append(outcome[1])
                        yield outcome[0]

    write_ragged(folder / "mels", mels(), np.float32)
    if faults:
        raise InputError(
            "\n".join([*faults[:20], f"Unusable recordings: {len(faults)}. Take them off the list."])
        )
    (folder / "digests.json").write_text(json.dumps(digests))
