"""Copies the next step's batches to the GPU while the current step is computed."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from common.data import MicroBatch, Share
from common.data.machine import prefetched


def copied_ahead(shares: Iterable[Share], device: torch.device) -> Iterator[Share]:
    """The host's batches stay too, since counting their rows or tokens must not wait for the GPU."""
    waiting: deque[Share] = deque()

    def as_one_batch(share: Share) -> MicroBatch:
        waiting.append(share)
        return MicroBatch(share.step, {index: part.batch for index, part in share.micro_batches.items()}, 0)

    for copy in prefetched(map(as_one_batch, shares), device):
        yield replace(waiting.popleft(), on_device=copy.batch)
