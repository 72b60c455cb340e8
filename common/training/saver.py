"""Saves checkpoints in the background, so that training waits only for a copy of the state."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from common.training import checkpoints
from common.training.exports import require_finite
from common.training.pieces import Part
from common.world import World


class Saver:
    """One save runs at a time, so memory holds one copy; a second one waits for the first."""

    def __init__(
        self, folder: Path, keep: int, first: Callable[[], None], writers: World | None = None
    ) -> None:
        """`first` makes durable what must be so before a checkpoint is. `writers` are the stepper's."""
        self._folder, self._keep, self._first = folder, keep, first
        self._writers = writers or World(torch.device("cpu"))
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None

    def start(self, step: int, state: Mapping[str, Any]) -> None:
        self.wait()
        self._running = self._thread.submit(self._write, step, checkpoints.copy_to_cpu(state))

    def _write(self, step: int, state: Mapping[str, Any]) -> None:
        own = {name: each.rows if isinstance(each, Part) else each for name, each in state["model"].items()}
        self._writers.on_all(lambda: require_finite(own, step))
        self._writers.on_main(self._first)
        checkpoints.save(self._folder, step, state, self._keep, self._writers)

    @property
    def failed(self) -> bool:
        return bool(self._running and self._running.done() and self._running.exception())

    def wait(self) -> None:
        """Until the latest checkpoint is whole and durable. Raises what kept it from that."""
        if self._running:
            self._running.result()

    def close(self) -> None:
        self._thread.shutdown()
