"""Folders of prepared data, built once however many processes ask."""

import json
import logging
import os
from collections.abc import Callable
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from filelock import FileLock

from common.errors import InputError
from common.files.atomic import new_folder
from common.files.digest import digest_value

log = logging.getLogger(__name__)

_WARNINGS = "warnings.json"


def cached(cache_dir: Path | None, name: str, key: Any, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills. `key` must hold all that its content depends on.

    Every rank calls this. They wait on a file lock and not in a collective, so a long build times nobody
    out, a killed builder blocks nobody, and nodes with a disk of their own each build a copy.
    """
    folder = (cache_dir or _default_folder()) / f"{name}-{digest_value(key)[:20]}"
    if not folder.exists():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder.with_name(f".{folder.name}.lock")).acquire()
        except OSError as error:
            raise InputError(
                f"can't write to {folder.parent}: {error.strerror}. Choose a --cache-dir."
            ) from None
        with lock:
            if not folder.exists():
                _build(folder, build)
                return folder
    # What the builder had to say about the data, such as rows left out, is as true for this run.
    for warning in json.loads((folder / _WARNINGS).read_text()):
        log.warning("%s", warning)
    return folder


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    heard = BufferingHandler(capacity=10_000)
    heard.setLevel(logging.WARNING)
    logging.getLogger().addHandler(heard)
    try:
        with new_folder(folder) as partial:
            build(partial)
            (partial / _WARNINGS).write_text(json.dumps([record.getMessage() for record in heard.buffer]))
    finally:
        logging.getLogger().removeHandler(heard)


def _default_folder() -> Path:
    if chosen := os.environ.get("SAMESTEP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samestep"
