"""Seeds the global generators that stock transforms and dropout draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(seed: int, device: torch.device | str | int | None = None) -> None:
    """Seeds the global generators of torch, NumPy and `random`, fast enough to do for every row.

    Args:
        seed: 64 random bits, such as `key` returns or `Loader.noise_seed` holds. NumPy gets only the upper
            32, so it can't tell small numbers apart.
        device: If this is a CUDA device, its generator is seeded too.
    """
    # torch.manual_seed visits every kind of device, at a hundred times the cost.
    torch.default_generator.manual_seed(seed)
    # torch keeps the low 32 bits. NumPy has the same algorithm, and would repeat torch's numbers from them.
    np.random.seed(seed >> 32)
    random.seed(seed)
    if device is not None and (chosen := torch.device(device)).type == "cuda":
        current = torch.cuda.current_device()  # This also makes the generators.
        torch.cuda.default_generators[current if chosen.index is None else chosen.index].manual_seed(seed)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Puts the CPU generators back afterwards, so that loading does not steer the caller's randomness."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
