"""What order-v1.json pins. Checkpoints and past runs depend on it: add to the file, never change it."""

import hashlib
import itertools
import random

import numpy as np

import feedline as fl


def first_rows(pipeline, seed, epoch, step=0):
    loader = fl.Loader(pipeline.batch(8), seed=seed)
    loader.set_epoch(epoch)
    loader.seek(step)
    return next(iter(loader)).tolist()


def digest(pipeline):
    (batch,) = fl.Loader(pipeline.batch(10**6), seed=1)
    return hashlib.sha256(batch.astype("<i8").tobytes()).hexdigest()


def raw_word(record, rng):
    """From the bit generator, whose stream NumPy keeps stable, unlike those of its distributions."""
    return [*record, int(rng.bit_generator.random_raw() >> 2)]


def global_words(record):
    return [*record, random.getrandbits(32), int(np.random.randint(2**31))]


def observed():
    numbers = fl.source(range(6)).map(lambda index: [index])
    sampled = fl.source(np.arange(5)).sample([1, 0, 2.5, 3, 0.5], 5000)
    after_batch = fl.source(range(8)).batch(4, collate=list).random_map(raw_word).map(global_words)
    return {
        **{
            f"shuffle of {size}, seed {seed}, epoch {epoch}": first_rows(
                fl.source(range(size)).shuffle(), seed, epoch, step=size // 16
            )
            for size in (1, 10, 4096, 4097, 65_537, 10**9, 2**62)
            for seed, epoch in ((0, 0), (0, 1), (2**64 - 1, 1000))
        },
        "whole shuffle of 100003": digest(fl.source(np.arange(100_003)).shuffle()),
        "sample": first_rows(sampled, 3, 2),
        "whole sample": digest(sampled),
        "whole shuffled sample": digest(sampled.shuffle()),
        "random_map": first_rows(numbers.shuffle().random_map(raw_word).random_map(raw_word), 4, 1),
        "random_map of draws": first_rows(numbers.sample([1, 1, 0, 0, 0, 0], 4).random_map(raw_word), 4, 1),
        "global generators": first_rows(numbers.map(global_words), 4, 1),
        "after batch": list(fl.Loader(after_batch, seed=4, rank=1, world_size=2)),
        "padding": [step.data.tolist() for step in fl.Loader(numbers.shuffle().batch(4, tail="pad")).steps()],
        "repeat": [
            b.tolist() for b in itertools.islice(fl.Loader(numbers.shuffle().batch(4), repeat=True), 4)
        ],
    }
