"""Checkpoints: tensors in safetensors, the rest in JSON, and checksums of both."""

import copy
import json
import logging
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from common.files.atomic import new_folder
from common.files.digest import digest_file
from common.runtime.errors import InputError, RunFailed

log = logging.getLogger(__name__)

FORMAT = 1
_TENSORS, _VALUES, _SUMS = "tensors.safetensors", "state.json", "SHA256SUMS"


def copy_to_cpu(value: Any) -> Any:
    """A state that training no longer changes. Safetensors also refuses tied weights and other strides."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    if isinstance(value, Mapping):
        return {key: copy_to_cpu(item) for key, item in value.items()}
    return copy.deepcopy(value)


def save(folder: Path, step: int, state: Mapping[str, Any], keep: int) -> None:
    """Saves what `copy_to_cpu` made of nested dicts, and only then removes the oldest checkpoints."""
    tensors: dict[str, torch.Tensor] = {}
    values = _take_tensors(state, "", tensors)
    path = folder / f"step-{step:08d}"
    try:
        with new_folder(path) as partial:
            save_file(tensors, partial / _TENSORS)
            (partial / _VALUES).write_text(json.dumps({"format": FORMAT, "state": values}))
            (partial / _SUMS).write_text(_checksums(partial))
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunFailed(f"can't write {path}: {cause}. The earlier checkpoints are intact.") from None
    # Any checkpoint from a later step is one that the resume found damaged.
    whole = [other for other in _listed(folder) if _step(other) <= step][-keep:]
    for entry in folder.glob("*step-*"):
        if entry not in whole and re.fullmatch(r"step-\d+|\.step-\d+\.\w+", entry.name):
            shutil.rmtree(entry)


def load_newest(folder: Path, up_to: float = math.inf) -> dict[str, Any] | None:
    """The newest whole checkpoint, of a step `up_to` this one. None if there is no checkpoint that early."""
    candidates = [path for path in _listed(folder) if _step(path) <= up_to]
    for path in reversed(candidates):
        try:
            if (path / _SUMS).read_bytes() == _checksums(path).encode():
                return _load(path)
            log.warning("%s is damaged (its checksums differ); trying an earlier one", path)
        except FileNotFoundError as error:
            log.warning("%s is damaged (%s is missing); trying an earlier one", path, error.filename)
    if candidates:
        raise InputError(
            f"every checkpoint in {folder} is damaged. Remove that folder to train from the start."
        )
    return None


def newest_step(folder: Path) -> int:
    return max(saved_steps(folder), default=0)


def saved_steps(folder: Path) -> list[int]:
    return [_step(path) for path in _listed(folder)]


def _load(path: Path) -> dict[str, Any]:
    stored = json.loads((path / _VALUES).read_text())
    if stored["format"] > FORMAT:
        raise InputError(f"{path} has format {stored['format']}, which needs a newer samestep")
    return dict(_put_tensors(stored["state"], load_file(path / _TENSORS)))


def _listed(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)), key=_step)


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _checksums(path: Path) -> str:
    return "".join(f"{digest_file(path / name)}  {name}\n" for name in (_TENSORS, _VALUES))


def _take_tensors(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        tensors[name] = value
        return {"$tensor": name}
    if isinstance(value, Mapping):
        return {key: _take_tensors(item, f"{name}/{key}", tensors) for key, item in value.items()}
    return value


def _put_tensors(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        # Off the memory-mapped file, which is pruned while the run goes on.
        return tensors[value["$tensor"]].clone()
    return {key: _put_tensors(item, tensors) for key, item in value.items()}
