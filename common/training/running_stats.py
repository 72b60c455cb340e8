"""BatchNorm's running statistics, made independent of which rank saw which micro-batch."""

import torch
from torch import Tensor, nn


class RunningStats:
    """Every micro-batch updates them from the step's starting values; the step averages the results."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        self._buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        self._nothing = torch.zeros(0, dtype=torch.float64, device=device)

    def read(self) -> Tensor:
        return torch.cat([self._nothing, *(buffer.flatten() for buffer in self._buffers)])

    def write(self, values: Tensor) -> None:
        pieces = values.split([buffer.numel() for buffer in self._buffers]) if self._buffers else ()
        for buffer, piece in zip(self._buffers, pieces, strict=True):
            # An average of equal counts can fall a hair short of the count.
            buffer.copy_((piece if buffer.is_floating_point() else piece.round()).view_as(buffer))
