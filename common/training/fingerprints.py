"""Short names for the bits of a gradient or a batch, by which two runs can be compared."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bit_sums(tensors: Sequence[Tensor]) -> Tensor:
    """For each tensor, the sum of its values' bits as integers, modulo 2**32. Nothing waits for the GPU.

    Unlike a sum of floats, it is the same in any order of addition, and loses no last bit.
    """
    return torch.stack([each.view(_INTEGERS[each.itemsize]).sum(dtype=torch.int32) for each in tensors])


def digest_of(value: Any) -> str:
    """Of tensors, arrays and plain values, however nested. Of any other object it covers only the type."""
    digest = hashlib.sha256()
    for part in _bytes_in(value):
        digest.update(part)
    return digest.hexdigest()[:16]


def _bytes_in(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        dense = value.detach().to_dense().cpu()
        yield f"{dense.shape} {dense.dtype}".encode()
        yield dense.flatten().clone().view(torch.uint8).numpy()
    elif isinstance(value, bytes):
        yield value
    elif value is None or isinstance(value, str | int | float):
        yield ascii(value).encode()
    elif isinstance(value, Mapping | list | tuple):
        for entry in value.items() if isinstance(value, Mapping) else value:
            yield from _bytes_in(entry)
            yield b","
    elif dataclasses.is_dataclass(value):
        yield from _bytes_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])
    elif hasattr(value, "__array_interface__"):  # NumPy's arrays and PIL's images.
        array = np.asarray(value)
        yield from _bytes_in(array.tolist() if array.dtype == object else [array.shape, array.tobytes()])
    else:
        yield type(value).__name__.encode()
