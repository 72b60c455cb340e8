"""Copies batches to the device, early enough that the GPU does not wait for them."""

from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .shares import MicroBatch


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves the tensors inside dicts, lists and tuples, and any other batch that has a `to` of its own."""
    if device.type == "cpu":
        return batch
    if hasattr(batch, "to") and not isinstance(batch, torch.Tensor):
        return batch.to(device)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def prefetched(loaded: Iterable[MicroBatch], device: torch.device) -> Generator[MicroBatch]:
    """Yields the micro-batches on `device`. On CUDA, a side stream copies one ahead of the computation."""
    if device.type != "cuda":
        yield from (part._replace(batch=to_device(part.batch, device)) for part in loaded)
        return
    copies = torch.cuda.Stream(device)
    ready = None
    for part in loaded:
        with torch.cuda.stream(copies):
            coming = part._replace(batch=to_device(part.batch, device))
        if ready is not None:
            yield ready
        # The wait is queued after the work on the batch before, so the copy overlaps with that work.
        ready = coming
        compute = torch.cuda.current_stream(device)
        compute.wait_stream(copies)
        for leaf in tree_leaves(dict(ready.batch) if hasattr(ready.batch, "keys") else ready.batch):
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                # Else the copy stream could reuse its memory while the compute stream still reads it.
                leaf.record_stream(compute)
    if ready is not None:
        yield ready
