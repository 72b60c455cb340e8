"""A sample's fields as bytes, by WebDataset's convention that the name's ending gives the type."""

import io
import json
import operator
from typing import Any

import numpy as np
import torch

_TEXTS = ("txt", "text", "transcript")
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_PICKLES = ("pyd", "pickle", "pkl", "pth", "pt")


def encode(field: str, value: Any) -> bytes:
    ending = field.rpartition(".")[2].lower()
    if ending in _PICKLES:
        raise ValueError("that ending stands for a pickle, which runs code when it is read; use npy or json")
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if ending in ("json", "jsn"):
        return json.dumps(value).encode()
    if ending in _INTEGERS:
        return str(operator.index(value)).encode()
    if ending == "npy":
        file = io.BytesIO()
        np.save(
            file, value.numpy(force=True) if isinstance(value, torch.Tensor) else value, allow_pickle=False
        )
        return file.getvalue()
    if isinstance(value, str):
        return value.encode()
    raise ValueError(f"a {type(value).__name__} needs a field that ends in json, npy or cls; else give bytes")


def decode(field: str, data: bytes) -> Any:
    """Images, audio and anything unknown stay bytes. So do pickles, which are never opened."""
    ending = field.rpartition(".")[2]
    if ending in _TEXTS:
        return data.decode()
    if ending in _INTEGERS:
        return int(data)
    if ending in ("json", "jsn"):
        return json.loads(data)
    if ending == "npy":
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return data
