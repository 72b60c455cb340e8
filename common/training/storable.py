"""Converts the state of any object to what a checkpoint holds, and back: dicts by text, and tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from common.runtime.errors import InputError

_SEQUENCES = {"$list": list, "$tuple": tuple}


def to_storable(value: Any, owner: str) -> Any:
    """JSON alone would turn keys into text and tuples into lists, and a resumed run would differ."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") and "/" not in key for key in value):
            return {key: to_storable(item, owner) for key, item in value.items()}
        return {"$items": to_storable(list(value.items()), owner)}
    for mark, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            items: Any = value
            return {mark: {str(place): to_storable(item, owner) for place, item in enumerate(items)}}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, Tensor | bool | int | float | str):
        return value
    raise InputError(
        f"the state of {owner} holds a {type(value).__name__}, but a checkpoint has no pickles: only tensors,"
        " numbers and text, in dicts, lists and tuples"
    )


def from_storable(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    if "$items" in value:
        return dict(from_storable(value["$items"]))
    for mark, kind in _SEQUENCES.items():
        if mark in value:
            return kind(map(from_storable, value[mark].values()))
    return {key: from_storable(item) for key, item in value.items()}
