"""Finds things in a run folder. The command line uses this too, so it imports no torch."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from common.errors import InputError
from common.files.atomic import write_json

T = TypeVar("T")

FORMAT = 1
RUN_RECORD, MODEL_RECORD, FORK_RECORD = "run.json", "samestep.json", "fork.json"


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_json(path, {"format": FORMAT, **record})


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = dict(json.loads(path.read_bytes()))
        newer = record["format"] > FORMAT
    except OSError as error:
        raise InputError(
            f"{path.parent} was not written by samestep: {path.name}: {error.strerror}"
        ) from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or was not written by samestep") from None
    if newer:
        raise InputError(f"{path} has format {record['format']}, which needs a newer samestep")
    return record


def read_typed_record(path: Path, kind: type[T]) -> T:
    """A record as the dataclass that it was written from."""
    try:
        return msgspec.convert(read_record(path), kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def model_folder(run: Path) -> Path:
    """A run's final/, or the folder itself if it is a saved model, such as RUN/best."""
    for folder in (run, run / "final"):
        if (folder / MODEL_RECORD).exists():
            return folder
    if not (run / RUN_RECORD).exists():
        raise InputError(f"{run} is neither a run folder nor a model that a run saved")
    hint = f", or use {run / 'best'}" if (run / "best").exists() else ""
    raise InputError(f"{run} has no final model yet. Finish the run{hint}.")


def logged_lines(path: Path, step: float = math.inf) -> Iterator[str]:
    """The whole lines of metrics.jsonl or trace.jsonl, up to a step."""
    if not path.exists():
        return
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            try:
                if json.loads(line)["step"] > step:
                    return
            except (ValueError, KeyError, TypeError):  # A kill cut the line short.
                return
            yield line
