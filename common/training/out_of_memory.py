"""Turns running out of memory into the flags with which the run can go on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from common.runtime.errors import OutOfMemory, RunFailed

_LAST_RESORTS = (
    "Try shorter rows, a smaller model, --precision bf16, or training with --shard on several GPUs."
)


@contextmanager
def explained(
    rows: int, micro_batches: int | None = None, run: Path | None = None, limit: str = "--device-batch"
) -> Iterator[None]:
    """Around the computing of up to `rows` rows at a time, in a `run` that may pin its `micro_batches`."""
    try:
        yield
    except RuntimeError as error:
        # The CPU allocator has no exception class of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        message = f"out of memory with {rows} rows at a time ({str(error).strip()})"
        if rows <= 1:
            raise RunFailed(f"{message}\n{_LAST_RESORTS}") from None
        if not (micro_batches and run):
            raise OutOfMemory(f"{message}\nThis goes on with fewer:", [limit, str(rows // 2)]) from None
        flags = ["--micro-batches", str(2 * micro_batches), "--out", f"{run}-k{2 * micro_batches}"]
        if any(run.glob("checkpoints/step-*")):
            flags += ["--fork", str(run)]
        message += "\n--micro-batches is part of the run, so this goes on with more of them in a new folder:"
        raise OutOfMemory(message, flags) from None
