"""Puts the ranks' evaluation outputs back in dataset order."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .order import Indices
from .ranks import Place


@dataclass
class Evaluated:
    """What a rank was given in an evaluation pass, as positions."""

    batches: list[Indices] = field(default_factory=list)
    missing: list[int] = field(default_factory=list)
    """The rows that have loaded as None."""


def gather_in_order(outputs: Any, rows: Sequence[Indices], place: Place, missing: Sequence[int] = ()) -> Any:
    """Does the work of `Loader.gather`.

    Args:
        outputs: This rank's outputs, in any of the forms that `Loader.gather` takes.
        rows: The positions in each batch that this rank was given. A filler has none, but one output.
        place: This process's rank, and its way to the others.
        missing: The positions of this rank's rows that have loaded as None.
    """
    if isinstance(outputs, Mapping):
        return {name: gather_in_order(values, rows, place, missing) for name, values in outputs.items()}
    if isinstance(outputs, list) and outputs and len(outputs) == len(rows) and _are_fields(outputs, rows):
        names = outputs[0] if isinstance(outputs[0], Mapping) else range(len(outputs[0]))
        fields = {
            name: gather_in_order([output[name] for output in outputs], rows, place, missing)
            for name in names
        }
        return fields if isinstance(outputs[0], Mapping) else tuple(fields.values())

    # A fault is sent on like a result, or the ranks that have none would wait for ever.
    by_rank = place.gather((_by_batch(outputs, rows), list(rows), list(missing)))
    for rank, (batches, their_rows, _) in enumerate(by_rank):
        if batches is None or not their_rows:
            raise ValueError(
                f"gather needs an output for each of the {len(their_rows)} batches of the last pass, with"
                f" an item for each row, or all those items in one sequence. Rank {rank}'s are neither."
            )
    real = [
        (batch, ids)
        for batches, their_rows, _ in by_rank
        for batch, ids in zip(batches or (), their_rows, strict=True)
        if len(ids)
    ]
    if holes := [position for *_, theirs in by_rank for position in theirs]:
        real.append(([None] * len(holes), np.array(holes)))
    order = np.argsort(np.concatenate([ids for _, ids in real]))
    parts = [batch for batch, _ in real]
    # Batches that were padded to different lengths can't be concatenated.
    row_shapes = {tuple(getattr(part, "shape", (0,)))[1:] for part in parts}
    if len(row_shapes) == 1 and not holes:
        if isinstance(parts[0], torch.Tensor):
            return torch.cat(parts)[order]
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)[order]
    items = [item for part in parts for item in part]
    return [items[index] for index in order]


def _are_fields(outputs: list[Any], rows: Sequence[Indices]) -> bool:
    """Whether each output is a dict or tuple of values that each have an item for every row."""
    for output, ids in zip(outputs, rows, strict=True):
        if not isinstance(output, Mapping | tuple):
            return False
        if not all(_holds(value, len(ids) or 1) for value in _values(output)):
            return False
    return True


def _values(output: Mapping[Any, Any] | tuple[Any, ...]) -> Any:
    return output.values() if isinstance(output, Mapping) else output


def _holds(value: Any, items: int) -> bool:
    # Default collation turns strings into a tuple. Any other tuple holds fields.
    texts = isinstance(value, tuple) and all(isinstance(item, str) for item in value)
    listed = texts or isinstance(value, list) or (isinstance(value, Sized) and getattr(value, "ndim", 0) > 0)
    return listed and len(value) == items


def _by_batch(outputs: Any, rows: Sequence[Indices]) -> list[Any] | None:
    """The outputs as one sequence for each batch, on the CPU, or None if they don't match the rows."""
    sizes = [len(ids) or 1 for ids in rows]
    if isinstance(outputs, list) and len(outputs) == len(sizes) and all(map(_holds, outputs, sizes)):
        return [_on_cpu(output) for output in outputs]
    if not _holds(outputs, sum(sizes)):
        return None
    return [_on_cpu(outputs[end - size : end]) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def _on_cpu(output: Any) -> Any:
    if isinstance(output, list):
        return list(map(_on_cpu, output))
    # A copy, since a slice would be sent with all of the tensor that it is from.
    return output.detach().to("cpu", copy=True) if isinstance(output, torch.Tensor) else output
