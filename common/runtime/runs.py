"""Finds things in a run folder. The command line uses this too, so it imports no torch."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from common.runtime.atomic import write_json
from common.runtime.errors import InputError

T = TypeVar("T")

FORMAT = 1
RUN_RECORD, MODEL_RECORD, FORK_RECORD = "run.json", "samestep.json", "fork.json"
CONFIG, PARENT_COPY = "config.toml", "parent"
"""A run's settings, and in a fork what it started from."""
METRICS, TRACE, FINGERPRINTS = "metrics.jsonl", "trace.jsonl", "fingerprints.jsonl"
CHECKPOINTS = "checkpoints"
RUNS = Path("runs")
"""Where a run goes without --out."""


def as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As they come back from a record, with lists for tuples."""
    return dict(json.loads(msgspec.json.encode(settings, enc_hook=str)))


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


def recorded_fork(folder: Path) -> dict[str, Any]:
    """The `parent` of a run and the `step` at which it left that, or nothing if it is no fork."""
    return read_record(folder / FORK_RECORD) if (folder / FORK_RECORD).exists() else {}


def holds_work(run: Path) -> bool:
    """Whether the folder has anything that a new run in its place would lose."""
    try:
        return any(any(run.glob(name)) for name in ("results.json", "checkpoints/step-*", "best"))
    except OSError:
        return False


def model_folder(run: Path) -> Path:
    """A run's final/, or the folder itself if it is a saved model, such as RUN/best."""
    for folder in (run, run / "final"):
        if (folder / MODEL_RECORD).exists():
            return folder
    if not (run / RUN_RECORD).exists():
        raise InputError(f"{run} is neither a run folder nor a model that a run saved")
    hint = f", or use {run / 'best'}" if (run / "best").exists() else ""
    raise InputError(f"{run} has no final model yet. Finish the run{hint}.")


def is_checkpoints(folder: Path) -> bool:
    return folder.name == CHECKPOINTS and not (folder / MODEL_RECORD).exists()


def logged_lines(path: Path, step: float = math.inf) -> Iterator[str]:
    """The whole lines of metrics.jsonl or a file like it, up to a step."""
    return (line for line, _ in _logged(path, step))


def logged(path: Path, step: float = math.inf) -> Iterator[dict[str, Any]]:
    """Those lines as objects, one at a time, since a trace can be larger than memory."""
    return (entry for _, entry in _logged(path, step))


def logged_entries(path: Path) -> dict[int, dict[str, Any]]:
    """All of those objects, by their step."""
    return {entry["step"]: entry for entry in logged(path)}


def _logged(path: Path, step: float) -> Iterator[tuple[str, dict[str, Any]]]:
    if not path.exists():
        return
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            try:
                if (entry := json.loads(line))["step"] > step:
                    return
            except (ValueError, KeyError, TypeError):  # A kill cut the line short.
                return
            yield line, entry


def last_state(run: Path) -> dict[str, Any]:
    """The plain values of the newest checkpoint, unchecked, or nothing."""
    try:
        return dict(json.loads(max(run.glob("checkpoints/step-*/state.json")).read_bytes())["state"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
