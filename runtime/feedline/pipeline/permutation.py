"""A keyed permutation that is computed for any positions on demand. Frozen under ORDER_VERSION."""

import math

import numpy as np

from feedline.pipeline.keys import Words, derive_words, scramble

_ROUNDS = 8
# A Feistel network on a tiny domain reaches some orders far more often than others. Sorting is exact.
_LARGEST_SORTED = 4096
_HALF_WORD = np.uint64(32)


def permute(positions: Words, size: int, seed: int, epoch: int) -> Words:
    """Where each of `positions`, all below `size`, lands in this seed's and epoch's permutation."""
    keys = derive_words(b"shuffle", (seed, epoch, size), _ROUNDS)
    if size <= _LARGEST_SORTED:
        ranks = scramble(scramble(np.arange(size, dtype=np.uint64), keys[0]), keys[1])
        return np.argsort(ranks).astype(np.uint64)[positions]

    # The network permutes a square a little larger than `size`. Following a value's cycle until it
    # comes back in range makes that a permutation of the range.
    side = np.uint64(math.isqrt(size - 1) + 1)
    values = _feistel(positions, side, keys)
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], side, keys)
    return values


def _feistel(values: Words, side: np.uint64, keys: Words) -> Words:
    left, right = np.divmod(values, side)
    for key in keys:
        # Multiply and shift maps a hash onto [0, side) with no division.
        total = left + (((scramble(right, key) >> _HALF_WORD) * side) >> _HALF_WORD)
        # The sum modulo side: a subtraction that wraps round is huge, and loses.
        left, right = right, np.minimum(total, total - side)
    joined: Words = left * side + right
    return joined
