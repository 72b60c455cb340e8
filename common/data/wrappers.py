"""Looks inside a loader, however it is wrapped, for its samplers and datasets."""

from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

_NEVER_WRAPPERS = (str, bytes, range, type, ModuleType, np.ndarray, torch.Tensor, torch.nn.Module)
_WRAPPER_METHODS = ("__iter__", "__getitem__", "set_epoch")


def set_epoch(loader: Any, epoch: int) -> None:
    """Calls `set_epoch` on a loader and on every sampler and dataset inside it, however they are wrapped.

    Args:
        loader: A loader, sampler or dataset, or a list or dict of them.
        epoch: The epoch, counted from 0.
    """
    for part in parts_of(loader):
        if callable(getattr(type(part), "set_epoch", None)):
            part.set_epoch(epoch)
        if isinstance(part, DataLoader) and part.persistent_workers and _follows_epochs(part.dataset):
            # Persistent workers hold copies of the dataset, so they must start again to see the change.
            part._iterator = None


def _follows_epochs(dataset: Any) -> bool:
    return any(hasattr(type(part), "set_epoch") for part in parts_of(dataset))


def parts_of(thing: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Yields the samplers, datasets and containers inside `thing`, and last `thing` itself.

    That order gives a wrapper the last word on what it wraps. `seen` has the ids of what was visited.
    """
    seen = set() if seen is None else seen
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if not getattr(type(thing), "passes_epochs_on", False):
        for held in _held_by(thing):
            if _may_be_a_wrapper(held):
                yield from parts_of(held, seen)
    yield thing


def _held_by(thing: Any) -> list[Any]:
    slots = [name for kind in type(thing).__mro__ for name in vars(kind).get("__slots__", ())]
    held = [*getattr(thing, "__dict__", {}).values(), *(getattr(thing, name, None) for name in slots)]
    if isinstance(thing, dict | list | tuple):
        entries = thing.values() if isinstance(thing, dict) else thing
        # A long one may be a dataset's million rows, which its first entry shows.
        if len(thing) <= 100 or any(_is_a_source(entry) for entry in islice(entries, 1)):
            held.extend(entries)
    return held


def _may_be_a_wrapper(thing: Any) -> bool:
    return not isinstance(thing, _NEVER_WRAPPERS) and any(hasattr(type(thing), m) for m in _WRAPPER_METHODS)


def _is_a_source(thing: Any) -> bool:
    return _may_be_a_wrapper(thing) and not isinstance(thing, Mapping | list | tuple)


def is_distributed(source: Any) -> bool:
    """Whether a sampler or stream, or one inside it, yields only one rank's rows."""
    return any(hasattr(type(part), "__iter__") and knows_its_rank(part) for part in parts_of(source))


def knows_its_rank(thing: Any) -> bool:
    """Whether it has a rank and a world size, under our names, torch's, Accelerate's or Hugging Face's."""
    pairs = (("num_replicas", "rank"), ("world_size", "rank"), ("num_processes", "process_index"))
    holders = thing, getattr(thing, "_distributed", None)
    return any(
        all(isinstance(getattr(holder, name, None), int) for name in pair)
        for holder in holders
        for pair in pairs
    )
