"""Saves checkpoints in the background, so that training waits only for a copy of the state."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common.training import checkpoints
from common.training.exports import require_finite


class Saver:
    """For rank 0. One save runs at a time, so memory holds one copy; a second one waits for the first."""

    def __init__(self, folder: Path, keep: int, first: Callable[[], None]) -> None:
        """`first` makes durable what must be so before a checkpoint is."""
        self._folder, self._keep, self._first = folder, keep, first
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None

    def start(self, step: int, state: Mapping[str, Any]) -> None:
        self.wait()
        self._running = self._thread.submit(self._write, step, checkpoints.copy_to_cpu(state))

    def _write(self, step: int, state: Mapping[str, Any]) -> None:
        require_finite(state["model"], step)
        self._first()
        checkpoints.save(self._folder, step, state, self._keep)

    @property
    def failed(self) -> bool:
        return bool(self._running and self._running.done() and self._running.exception())

    def wait(self) -> None:
        """Until the latest checkpoint is whole and durable. Raises what kept it from that."""
        if self._running:
            self._running.result()

    def close(self) -> None:
        self._thread.shutdown()
