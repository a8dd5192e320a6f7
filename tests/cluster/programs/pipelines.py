"""The pipelines that the test workers serve."""

import socket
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


def one_lane():
    return fl.stream(["only"], lambda shard: range(2048)).map(dawdle).batch(1, lanes=1)


def from_one_disk(*, host):
    """Each record takes its turn at programs/disk.py, however many workers there are."""

    def read(record):
        with socket.create_connection((host, 7000)) as disk:
            disk.recv(1)
        return record

    return fl.source(range(2048)).map(read).batch(1)
