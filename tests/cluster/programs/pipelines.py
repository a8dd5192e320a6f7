"""The pipelines that the test workers serve."""

import time

import numpy as np

import feedline as fl


def add_noise(record, rng):
    return {"id": record, "noise": rng.random(4096, dtype=np.float32)}


def train():
    return fl.source(range(2048)).shuffle().random_map(add_noise).batch(32)


def fetch(record):
    time.sleep(0.005)
    return record


def slow():
    return fl.source(range(2048)).map(fetch).random_map(add_noise).batch(8)


def dawdle(record):
    time.sleep(0.25)
    return record


def four_steps_a_second():
    return fl.source(range(2048)).map(dawdle).batch(1)


def echo(text):
    return fl.source([text]).batch(1)
