"""Recognises things by content, since clusters restage files under new paths and dates."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_files(paths: Iterable[Path]) -> str:
    return digest_value([digest_file(path) for path in paths])


def digest_value(value: Any) -> str:
    """Of anything that JSON can hold, dataclasses included."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def digest_arrays(arrays: Iterable[Any]) -> str:
    """Of NumPy arrays, or of tensors on the CPU."""
    contiguous = (np.ascontiguousarray(np.asarray(array)) for array in arrays)
    return digest_value([[array.shape, hashlib.sha256(array.data).hexdigest()] for array in contiguous])
