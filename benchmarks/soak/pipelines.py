"""What the soak reads. Epochs are short and end unevenly, so that many faults fall on an epoch's end."""

import ctypes
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import feedline as fl

WORLD_SIZES = (1, 2, 3)
"""Those that divide both pipelines' batches and lanes."""

_BATCH, _LANES = 12, 6


class Pictures:
    def __len__(self) -> int:
        return 1003

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"id": index, "name": f"picture {index}", "pixels": np.full((64, 64), index % 251, np.uint8)}


def add_noise(picture: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    noise = np.frombuffer(rng.bytes(picture["pixels"].size), np.uint8)
    return {**picture, "pixels": picture["pixels"] ^ noise.reshape(picture["pixels"].shape)}


def indexed() -> fl.Pipeline:
    # Not `pure`: on a busy machine that starts a pool of reading threads, which would pass for growth.
    return fl.source(Pictures()).shuffle().random_map(add_noise).batch(_BATCH, tail="pad")


def documents(shard: int) -> Iterator[np.ndarray]:
    for number in range(60 + 7 * shard):
        first = (shard << 24) + (number << 12)
        yield np.arange(first, first + 100 + number * 389 % 1500, dtype=np.int32)


def is_wanted(document: np.ndarray) -> bool:
    return bool(len(document) % 5)


def crop(document: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return document[rng.integers(50) :]


def stream() -> fl.Pipeline:
    shuffled = fl.stream(range(10), documents).shuffle(48)
    return shuffled.filter(is_wanted).random_map(crop).pack(512).batch(_BATCH, tail="pad", lanes=_LANES)


def timed(*, size: int, seconds: float, hold_gil: bool = False) -> fl.Pipeline:
    """The numbers up to `size`, each of which takes a worker that long."""

    def work(number: int) -> int:
        if hold_gil:
            ctypes.PyDLL(None).usleep(round(1e6 * seconds))
        else:
            time.sleep(seconds)
        return number

    return fl.source(range(size)).map(work)


ENTRYPOINTS = {function.__name__: f"{__name__}:{function.__name__}" for function in (indexed, stream, timed)}
