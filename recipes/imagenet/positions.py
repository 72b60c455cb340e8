"""A Vision Transformer's position embeddings, for another image size than it was trained at."""

import math

import torch
from torch import Tensor


def resized_positions(name: str, weights: Tensor, shape: torch.Size) -> Tensor:
    """Interpolates the grid of patches (Dosovitskiy et al., 2021). Any other tensor stays as it is."""
    is_positions = "pos" in name and weights.ndim == len(shape) == 3 and weights.shape[::2] == shape[::2]
    if not is_positions or weights.shape == shape:
        return weights
    # The tokens before the patches, such as the class token, keep their embeddings.
    for extra in range(min(weights.shape[1], shape[1])):
        old, new = (math.isqrt(tokens - extra) for tokens in (weights.shape[1], shape[1]))
        if (old**2 + extra, new**2 + extra) == (weights.shape[1], shape[1]):
            grid = weights[:, extra:].unflatten(1, (old, old)).permute(0, 3, 1, 2).float()
            grid = torch.nn.functional.interpolate(grid, (new, new), mode="bicubic", antialias=True)
            return torch.cat([weights[:, :extra], grid.flatten(2).mT], 1)
    return weights
