"""Pipelines for TensorFlow to read. They import no TensorFlow."""

import functools
import time

import ml_dtypes
import numpy as np

import feedline as fl


def _every_kind(index):
    return {
        "id": index,
        "Z": (np.full((2, 3), index, np.float32), {"even": index % 2 == 0}),
        "half": np.array([index, 0.5], ml_dtypes.bfloat16),
        "text": f"récord {index}",
        "raw": bytes([index, 0]),
    }


def _with_nothing(batch):
    return {**batch, "nothing": None}


def every_kind():
    return fl.source(range(10)).shuffle().map(_every_kind).batch(4).map(_with_nothing)


def _slowly(seconds, index):
    time.sleep(seconds)
    return index


def numbers(*, size=40, batch=4, seconds=0.0, stream=False):
    pipeline = fl.source(range(size)).shuffle().map(functools.partial(_slowly, seconds))
    return (pipeline.filter(np.isfinite) if stream else pipeline).batch(batch)


def _fail_on_30(index):
    if index == 30:
        raise ValueError("thirty is bad " + "é" * 20_000)
    return index


def failing():
    return fl.source(range(40)).map(_fail_on_30).batch(4)


def _ramp(index):
    return np.arange(index, index + (50 << 20), dtype=np.uint32)


def is_ramp(array, first, size):
    """In pieces, since fresh memory is most of what a test with a huge element costs."""
    pieces = ((start, array[start : start + (1 << 16)]) for start in range(0, size, 1 << 16))
    return array.shape == (size,) and all(
        np.array_equal(piece, np.arange(first + start, first + start + len(piece))) for start, piece in pieces
    )


def huge():
    return fl.source(range(1)).map(_ramp)


def _point(index):
    x = np.random.default_rng(index).normal(size=2).astype(np.float32)
    return {"x": x, "id": np.float32(index)}, np.float32(x @ [2, -3])


def line(*, size=40, batch=4, tail="keep", stream=False):
    pipeline = fl.source(range(size)).shuffle()
    return (pipeline.filter(np.isfinite) if stream else pipeline).map(_point).batch(batch, tail=tail)


def pairs():
    return fl.source([(inputs["x"], target) for inputs, target in map(_point, range(40))]).batch(4)
