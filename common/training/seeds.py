"""Seeds for what every rank does alike, such as an optimizer's or a hook's draws."""

from typing import Literal, get_args

import torch

from common.data import Purpose, key, seed_generators

Occasion = Literal["adapters", "loss", "update"]


def seed_alike(seed: int, step: int, occasion: Occasion, device: torch.device | None = None) -> None:
    """Otherwise each rank's generators would stand wherever its last micro-batch left them."""
    # Keys that come from the seed directly are the micro-batches', so these come from one derived from it.
    derived = key(seed, Purpose.NOISE)
    seed_generators(key(derived, Purpose.NOISE, step, get_args(Occasion).index(occasion)), device)
