"""Loads the next step's batches, and copies them to the GPU, while the current step is computed."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from common.data import MicroBatch, Share
from common.data.machine import prefetched


class Lookahead(Iterator[Share]):
    """Lets the loop load a share early, at a moment when it would only wait for the GPU."""

    def __init__(self, shares: Iterator[Share]) -> None:
        self._shares = shares
        self._next: Share | Exception | None = None

    def load_next(self) -> None:
        if self._next is None:
            try:
                self._next = next(self._shares)
            except Exception as error:  # The end, or a bad row. Neither may cut the step in hand short.
                self._next = error

    def __next__(self) -> Share:
        self.load_next()
        loaded, self._next = self._next, None
        if isinstance(loaded, Exception):
            raise loaded
        assert loaded
        return loaded


def copied_ahead(shares: Iterable[Share], device: torch.device) -> Iterator[Share]:
    """The host's batches stay too, since counting their rows or tokens must not wait for the GPU."""
    waiting: deque[Share] = deque()

    def as_one_batch(share: Share) -> MicroBatch:
        waiting.append(share)
        return MicroBatch(share.step, {index: part.batch for index, part in share.micro_batches.items()}, 0)

    for copy in prefetched(map(as_one_batch, shares), device):
        yield replace(waiting.popleft(), on_device=copy.batch)
