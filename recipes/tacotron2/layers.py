"""The encoder and the post-net. Padding reaches no real position in either, and no statistic."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


class MaskedBatchNorm(nn.BatchNorm1d):
    running_mean: Tensor
    running_var: Tensor

    def forward(self, values: Tensor, real: Tensor) -> Tensor:  # type: ignore[override]
        """Of rows by channels by positions. `real` is 1 where they are no padding."""
        if not self.training:
            return super().forward(values)
        count = real.sum()
        mean = (values.float() * real).sum((0, 2)) / count
        centred = (values - mean[:, None]) * real
        variance = centred.square().sum((0, 2)) / count
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum or 0.0)
            self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), self.momentum or 0.0)
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias[:, None], centred, scale[:, None])


class LSTM(nn.LSTM):
    """Outside autocast, which would pick kernels that some CPUs lack, while the state adds up rounding.

    Its tensors are fp32. On GPUs from Ampere on, cuDNN still multiplies them in TF32.
    """

    def forward(self, inputs: Tensor, state: Any = None) -> tuple[Tensor, Any]:  # type: ignore[override]
        with torch.autocast(inputs.device.type, enabled=False):
            return super().forward(inputs.float(), state)


class Convolutions(nn.Module):
    def __init__(self, widths: list[int], activation: nn.Module, dropout: float, ends_linear: bool) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv1d(*pair, 5, padding=2, bias=False) for pair in pairwise(widths)
        )
        self.norms = nn.ModuleList(MaskedBatchNorm(width) for width in widths[1:])
        self.activation = nn.Sequential(activation, nn.Dropout(dropout))
        self._activated = len(self.norms) - ends_linear

    # The compiler would build a convolution's backward pass anew for each length.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, values: Tensor, is_real: Tensor) -> Tensor:
        """Of rows by positions by channels."""
        values, real = values.transpose(1, 2), is_real[:, None].float()
        for depth, (convolution, norm) in enumerate(zip(self.convolutions, self.norms, strict=True)):
            values = norm(convolution(values * real), real)
            if depth < self._activated:
                values = self.activation(values)
        return values.transpose(1, 2)


class Encoder(nn.Module):
    def __init__(self, symbols: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, width)
        self.convolutions = Convolutions([width] * 4, nn.ReLU(), dropout, ends_linear=False)
        # Two plain LSTMs, since a packed bidirectional one needs lengths on the host, and on a CPU is slower.
        self.forwards, self.backwards = (LSTM(width, width // 2, batch_first=True) for _ in range(2))

    def forward(self, letters: Tensor, is_real: Tensor) -> Tensor:
        features = self.convolutions(self.embedding(letters), is_real)
        places = torch.arange(letters.shape[1], device=letters.device)
        mirror = torch.where(is_real, is_real.sum(1, keepdim=True) - 1 - places, places)[..., None]
        from_the_end = self.backwards(features.take_along_dim(mirror, 1))[0].take_along_dim(mirror, 1)
        return torch.cat([self.forwards(features)[0], from_the_end], 2)
