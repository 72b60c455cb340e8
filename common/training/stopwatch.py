"""Times work on the device that does it, without waiting for that device."""

import time
from typing import Any

import torch
from torch import Tensor


class Stopwatch:
    """Adds up the spans from each `start` to its `stop`.

    The host only queues a GPU's work, so its own clock says nothing there. The marks are queued too, as
    CUDA events, and a span lasts from the GPU's reaching one mark to its reaching the next.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._began: Any = None
        self._spans: list[tuple[Any, Any]] = []

    def start(self) -> None:
        self._began = self._mark()

    def stop(self) -> None:
        self._spans.append((self._began, self._mark()))

    def stop_after_backward(self, loss: Tensor) -> None:
        """Stops when this rank has computed the gradients of `loss`, and before DDP waits for the others'."""
        # Autograd calls these back in the order of their queueing, and the hook on the loss runs first.
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(self.stop))

    def take_seconds(self) -> float:
        """Reads the total and resets it. The device must have got past the last `stop`."""
        spans, self._spans = self._spans, []
        if self._device.type == "cuda":
            return sum(began.elapsed_time(ended) for began, ended in spans) / 1000
        return sum(ended - began for began, ended in spans)

    def _mark(self) -> Any:
        if self._device.type == "cuda":
            return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()
