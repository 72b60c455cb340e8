"""Random numbers and permutations as pure functions of a seed and a position.

An ordinary generator has state: its millionth number needs all those before it, and a checkpoint has to save
it. Here each number is a hash of (seed, purpose, epoch, position). So any rank or worker can compute any part
of an epoch directly, and a resume needs only the position.

Stored runs resume through these functions: changing a constant changes every run's order.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Keys = NDArray[np.uint64]

# Python's integers don't overflow, so this wraps them to 64 bits, as NumPy's do by themselves.
_MASK = 2**64 - 1
# 2**64 over the golden ratio, SplitMix64's increment. Its multiples spread evenly over 64 bits.
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = 6
# A Feistel network on a few bits reaches few of the permutations, so small sets sort random keys.
_SORTED_UP_TO = 4096


class Purpose(IntEnum):
    """What a random number is for. It is hashed into each `key`, so one seed's uses are independent."""

    ORDER = 1  # The shuffle of an epoch's rows.
    WEIGHTED_DRAW = 2  # Weighted sampling.
    STEP_ORDER = 3  # The shuffle of steps whose rows were grouped by length.
    ROW = 4  # Loading and augmenting one row.
    COLLATE = 5  # Collating a micro-batch, which may mix or mask its rows.
    NOISE = 6  # The forward pass of a micro-batch, such as dropout.
    INITIAL_WEIGHTS = 7  # Initialising the model.
    SPLIT = 8  # Holding rows out of training.
    SUBSET = 9  # Choosing a fraction of the rows.
    STREAM = 10  # Reading a stream that shuffles itself.
    FOREIGN_SAMPLER = 11  # Running the sampler inside a DistributedProxySampler.
    HELD_GENERATOR = 12  # A generator that a dataset, transform, collator or model holds.
    SOURCES = 13  # The turns that a mixture's datasets take.
    LAP = 14  # The shuffle of one pass through one of them.


def _mix(word: Any) -> Any:
    """SplitMix64's finaliser, for an int or an array: each input bit flips about half of the output's."""
    word = ((word ^ (word >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    word = ((word ^ (word >> 27)) * 0x94D049BB133111EB) & _MASK
    return word ^ (word >> 31)


def key(seed: int, purpose: Purpose, epoch: int = 0, position: int = 0) -> int:
    """Derives a 64-bit seed for one use. Equal arguments give the same seed in any process.

    The parts are hashed in turn. With the usual `seed + epoch`, seed 0's second epoch would be seed 1's
    first.

    Args:
        seed: The run's seed.
        purpose: What the result is for.
        epoch: The epoch, counted from 0.
        position: Which one of many, such as a row's position in the epoch.
    """
    state = 0
    for part in (seed, purpose, epoch):
        state = _mix((state + int(part) + _GOLDEN) & _MASK)
    return _mix((state + int(position) * _GOLDEN) & _MASK)


def keys(stream: int, positions: Indices) -> Keys:
    """64 random bits for each of the `positions`, in the random sequence that the `key` in `stream` seeds."""
    return _mix((positions.astype(np.uint64) + 1) * _GOLDEN + stream)


def uniform(stream: int, positions: Indices) -> NDArray[np.float64]:
    """As `keys`, but a float in [0, 1) for each position."""
    # A float64 holds 53 bits exactly, so the other 11 are dropped.
    return (keys(stream, positions) >> 11) * 2.0**-53


def permute(positions: Indices, size: int, stream: int) -> Indices:
    """Returns `permutation[positions]` for a random permutation of `range(size)`, without building it.

    Time and memory follow the number of positions, so shuffling a billion rows needs no list of them.

    Args:
        positions: Indices into the permutation, each below `size`.
        size: The number of items that are permuted.
        stream: A `key`, which chooses the permutation.
    """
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
    """A keyed bijection on the integers of `bits` bits, built as block ciphers are.

    Each round XORs one half of the bits with a hash of the other half, and swaps the halves. That can be
    undone whatever the hash is, so no two inputs give the same output.
    """
    left_bits, right_bits = bits // 2, bits - bits // 2
    # A half fits in 32 bits, which vector instructions multiply twice as fast as 64.
    left = (values >> right_bits).astype(np.uint32, copy=False)
    right = (values & (2**right_bits - 1)).astype(np.uint32, copy=False)
    for round_key in round_keys:
        noise = right + round_key
        # The hash works in place, since a new array for each operation would cost more than the arithmetic.
        noise *= 0x9E3779B9
        noise ^= noise >> 15
        noise *= 0x85EBCA6B
        # A product's top bits are its best mixed ones.
        noise >>= 32 - left_bits
        noise ^= left
        left, right = right, noise
        left_bits, right_bits = right_bits, left_bits
    return (left.astype(values.dtype, copy=False) << right_bits) | right
