"""Recognises things by content, since clusters restage files under new paths and dates."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np


def digest_file(path: Path) -> str:
    """The SHA-256 of a file's bytes, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_files(paths: Iterable[Path]) -> str:
    """One digest of several files' contents. Their order matters, and their names don't."""
    return digest_value([digest_file(path) for path in paths])


def digest_value(value: Any) -> str:
    """The SHA-256 of anything that JSON can hold, dataclasses included. The order of keys doesn't matter."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def digest_arrays(arrays: Iterable[Any]) -> str:
    """One digest of the shapes and bytes of NumPy arrays, or of tensors on the CPU."""
    contiguous = (np.ascontiguousarray(np.asarray(array)) for array in arrays)
    return digest_value([[array.shape, hashlib.sha256(array.data).hexdigest()] for array in contiguous])
