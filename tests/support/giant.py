"""One batch of 3 GB. It is zeros, which take the worker no memory, with a few marks to show their place."""

import numpy as np

import feedline as fl

ROWS, WORDS = 3, 125_000_000
MARKED = np.array([*range(0, WORDS, 9_999_991), WORDS - 1])


def row(index):
    words = np.zeros(WORDS, np.int64)
    words[MARKED] = index * WORDS + MARKED + 1
    return words


def train():
    return fl.source(range(ROWS)).map(row, pure=True).batch(ROWS)


def check(batch):
    assert batch.nbytes == 3 * 10**9
    assert np.array_equal(batch[:, MARKED], np.arange(ROWS)[:, None] * WORDS + MARKED + 1)
    assert np.count_nonzero(batch) == ROWS * len(MARKED)
