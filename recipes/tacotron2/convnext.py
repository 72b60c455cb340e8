"""ConvNeXt's blocks (Liu et al., 2022) over a sequence. Padding reaches no real position."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_EXPANSION = 3


class Block(nn.Module):
    def __init__(self, width: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, (1, kernel), padding=(0, kernel // 2), groups=width)
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, _EXPANSION * width)
        self.down = nn.Linear(_EXPANSION * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, values: Tensor, is_real: Tensor) -> Tensor:
        """Of rows by positions by channels."""
        mixed = self._mixed(values * is_real[..., None])
        return values + self.dropout(self.down(functional.gelu(self.up(self.norm(mixed)))))

    # The compiler would build a convolution's backward pass anew for each length.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _mixed(self, values: Tensor) -> Tensor:
        # As an image of one line with its channels last, the tensor needs no copy and gets the fast kernels.
        return self.mix(values[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0]


class Blocks(nn.Module):
    def __init__(self, depth: int, width: int, kernel: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, kernel, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, values: Tensor, is_real: Tensor) -> Tensor:
        for block in self.blocks:
            values = block(values, is_real)
        return self.norm(values)
