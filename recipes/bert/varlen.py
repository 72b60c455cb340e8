"""`--varlen`: packed rows form one sequence, and attention kernels for variable lengths keep them apart.

Unlike a mask, that costs nothing between rows, so it pays for long texts. The kernels are CUDA's: on a CPU,
torch pads the rows again. Nested tensors reach them with dropout, which torch's `varlen_attn` lacks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "samestep_varlen"


class Bounds(NamedTuple):
    offsets: Tensor
    """Where each row starts, and where the last one ends."""
    shortest: int
    longest: int
    """Torch would wait for the GPU to learn these two."""


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    bounds: Bounds | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """Of rows by heads by tokens by features. Evaluation's batches have no `bounds`."""
    if bounds is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **given)
    offsets, shortest, longest = bounds
    nested = (
        torch.nested.nested_tensor_from_jagged(
            each[0].transpose(0, 1), offsets, min_seqlen=shortest, max_seqlen=longest
        ).transpose(1, 2)
        for each in (query, key, value)
    )
    attended = torch.nn.functional.scaled_dot_product_attention(
        next(nested), next(nested), next(nested), dropout_p=given["dropout"], scale=given["scaling"]
    )
    return attended.transpose(1, 2).values()[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
