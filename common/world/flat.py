"""Many gradients in one tensor, so that one collective carries them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def views_like(parameters: Sequence[Tensor], values: Tensor) -> list[Tensor]:
    """A piece of `values` for each parameter. The strides keep a channels-last gradient channels-last."""
    sizes = [parameter.numel() for parameter in parameters]
    return [
        piece.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
        for piece, parameter in zip(values.view(-1)[: sum(sizes)].split(sizes), parameters, strict=True)
    ]
