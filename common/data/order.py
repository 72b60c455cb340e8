"""Random keys and permutations as pure functions, so that no generator has to be saved or replayed.

Stored runs resume through these functions: changing a constant changes every run's order.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Keys = NDArray[np.uint64]

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = 6
# A Feistel network on a few bits reaches few of the permutations, so small sets sort random keys.
_SORTED_UP_TO = 4096


class Purpose(IntEnum):
    """Keeps the uses of one seed independent of each other."""

    ORDER = 1
    WEIGHTED_DRAW = 2
    STEP_ORDER = 3
    ROW = 4
    COLLATE = 5
    NOISE = 6
    INITIAL_WEIGHTS = 7
    SPLIT = 8
    SUBSET = 9
    STREAM = 10
    FOREIGN_SAMPLER = 11


def _mix(word: Any) -> Any:
    """SplitMix64's finaliser, for an int or an array: each input bit flips about half of the output's."""
    word = ((word ^ (word >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    word = ((word ^ (word >> 27)) * 0x94D049BB133111EB) & _MASK
    return word ^ (word >> 31)


def key(seed: int, purpose: Purpose, epoch: int = 0, position: int = 0) -> int:
    """64 random bits. The parts are hashed in turn, since `seed + epoch` would make seeds overlap."""
    state = 0
    for part in (seed, purpose, epoch):
        state = _mix((state + int(part) + _GOLDEN) & _MASK)
    return _mix((state + int(position) * _GOLDEN) & _MASK)


def keys(stream: int, positions: Indices) -> Keys:
    """64 random bits for each position of the stream that a `key` names."""
    return _mix((positions.astype(np.uint64) + 1) * _GOLDEN + stream)


def uniform(stream: int, positions: Indices) -> NDArray[np.float64]:
    """A number from 0 up to 1 for each position."""
    return (keys(stream, positions) >> 11) * 2.0**-53


def permute(positions: Indices, size: int, stream: int) -> Indices:
    """What a random permutation of `range(size)` holds at these positions, without building it."""
    if size <= _SORTED_UP_TO:
        return np.argsort(keys(stream, np.arange(size)), kind="stable")[positions]
    bits = (int(size) - 1).bit_length()
    round_keys = keys(stream, np.arange(_ROUNDS)).astype(np.uint32)
    values = _feistel(positions.astype(np.uint32 if bits < 32 else np.uint64), bits, round_keys)
    # The network permutes a power of two. Following a value until it is back in range keeps a bijection.
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = walked = _feistel(values[outside], bits, round_keys)
        outside = outside[walked >= size]
    return values.astype(np.int64)


def _feistel(values: NDArray[Any], bits: int, round_keys: NDArray[np.uint32]) -> NDArray[Any]:
    left_bits, right_bits = bits // 2, bits - bits // 2
    # A half fits in 32 bits, which vector instructions multiply twice as fast as 64.
    left, right = (
        half.astype(np.uint32, copy=False) for half in (values >> right_bits, values & (2**right_bits - 1))
    )
    for round_key in round_keys:
        noise = right + round_key
        noise *= 0x9E3779B9
        noise ^= noise >> 15
        noise *= 0x85EBCA6B
        noise >>= 32 - left_bits
        noise ^= left
        left, right, left_bits, right_bits = right, noise, right_bits, left_bits
    return (left.astype(values.dtype, copy=False) << right_bits) | right
