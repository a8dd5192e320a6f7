"""The pipelines that the test workers serve."""

import numpy as np

import feedline as fl


def add_noise(record, rng):
    return {"id": record, "noise": rng.random(4096, dtype=np.float32)}


def train():
    return fl.source(range(2048)).shuffle().random_map(add_noise).batch(32)


def echo(text):
    return fl.source([text]).batch(1)
