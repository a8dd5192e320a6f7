"""Pipelines that the tests' workers import."""

import dataclasses
import functools
import io
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

import feedline as fl


class Noisy:
    """Draws from the global generators, as datasets written for PyTorch do."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"id": index, "python": random.random(), "numpy": np.random.rand(3), "name": f"r{index}"}


def augment(record, rng):
    return {**record, "noise": rng.normal(size=(4, 5)).astype(np.float32)}


def pause(record, seconds):
    time.sleep(seconds)
    return record


def hold_once(record, trap, at):
    """The first process to reach record `at` leaves its pid in the folder `trap`, and waits there."""
    if record["id"] == at:
        try:
            os.symlink(str(os.getpid()), Path(trap, "held"))
        except FileExistsError:
            return record
        while not Path(trap, "released").exists():
            time.sleep(0.01)
    return record


def noisy(*, size=100, batch=8, tail="pad", mask="valid", delay=0, trap=None, at=None):
    pipeline = fl.source(Noisy(size)).shuffle().random_map(augment)
    if delay:
        pipeline = pipeline.map(functools.partial(pause, seconds=delay))
    if trap:
        pipeline = pipeline.map(functools.partial(hold_once, trap=trap, at=at))
    return pipeline.batch(batch, tail=tail, mask=mask) if batch else pipeline


def counting(*, size=10, batch=4, tail="keep", shuffle=False):
    pipeline = fl.source(np.arange(size))
    pipeline = pipeline.shuffle() if shuffle else pipeline
    return pipeline.batch(batch, tail=tail) if batch else pipeline


def pixels(*, size=64, batch=4, row_bytes=1 << 18, shuffle=True, mapped=False):
    images = np.random.default_rng(0).integers(0, 256, (size, row_bytes), np.uint8)
    pipeline = fl.source({"id": np.arange(size), "image": images})
    pipeline = pipeline.shuffle() if shuffle else pipeline
    return (pipeline.map(dict, pure=True) if mapped else pipeline).batch(batch)


def everything(index):
    import ml_dtypes  # slow to import, and most workers here have no use for it

    return {
        "bfloat16": np.full((2, 3), index / 7, ml_dtypes.bfloat16),
        "nested": [np.int8(index), (None, f"é{index}\ud800", bytes([index]) * 300), {7: index / 3}],
        "strided": np.arange(40_000, dtype=">f8").reshape(200, 200).T[::2],
        "empty": np.zeros((0, 3)),
        "flag": index % 2 == 0,
        "tokens": [index, 1, 2],
        "when": np.datetime64("2020-01-01") + np.timedelta64(index, "D"),
    }


def varied(*, collate="default"):
    pipeline = fl.source(range(9)).map(everything)
    return pipeline if collate == "none" else pipeline.batch(4, collate=list if collate == "list" else None)


def growing(*, size=60):
    """Steps from one byte to several megabytes."""
    return fl.source(range(size)).map(
        lambda index: np.full(1 if index < 20 else 90_000 * index, index, np.uint8)
    )


def reused_buffer():
    buffer = np.zeros(20_000, np.int64)

    def fill(index):
        buffer[:] = index
        return buffer

    return fl.source(range(200)).map(fill)


def explode(index, at, how):
    if index != at:
        return index
    if how == "segfault":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "exit":
        sys.exit(3)
    if how == "unsendable":
        return object()
    raise (StopIteration if how == "stop" else ValueError)(f"bad record {index}")


def failing(*, at=13, how="raise", size=40):
    return fl.source(range(size)).map(functools.partial(explode, at=at, how=how)).batch(4)


def whose(*, size=400, delay=0.005):
    """Breaks the rules on purpose: each record is the pid of the process that computed it."""
    return fl.source(range(size)).map(lambda _: pause(os.getpid(), delay))


@functools.cache
def _fork_once():
    if not os.fork():
        time.sleep(100)
        os._exit(0)


def forking():
    return whose(size=100_000).map(lambda pid: _fork_once() or pid)


def listed(*, names):
    return fl.source(list(names))


def sized(size, *, batch=4):
    return fl.source(np.arange(size)).batch(batch)


def needs_params(*, size):
    if size < 0:
        raise ValueError("a negative size")
    return fl.source(range(size))


def random_split():
    return fl.source(np.random.permutation(1000)[:40].tolist()).map(functools.partial(pause, seconds=0.005))


def not_a_pipeline():
    return [1, 2, 3]


def dies_on_load():
    os.kill(os.getpid(), signal.SIGKILL)


def entrypoints(*names):
    return {name: f"{__name__}:{name}" for name in names}


def crunch(record, seconds):
    deadline = time.thread_time() + seconds
    while time.thread_time() < deadline:
        pass
    return record


class Remote:
    def __init__(self, latency):
        self.latency = latency

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return {"id": pause(index, self.latency), "image": np.full((8, 8, 3), index % 256, np.uint8)}


def staged(*, cpu=0.0, latency=0.0, batch=4):
    """Its records cost `latency` seconds of waiting in the source, and `cpu` seconds of work in a stage."""
    return (
        fl.source(Remote(latency))
        .map(functools.partial(crunch, seconds=cpu))
        .random_map(augment)
        .batch(batch)
    )


def photo(index):
    image = np.zeros((12, 16, 3), np.float32)
    image[: index % 12] = index
    return {
        "id": index,
        "image": image,
        "name": f"é{index}",
        "raw": b"x\0" * index,
        "../../up": np.arange(index),
    }


def normalise(record, at):
    image = record["image"]
    image /= 0.0 if record["id"] == at else 50.0  # in place, so a debugger must have copied it
    return {"id": record["id"], "image": image, "name": record["name"]}


def spiking(*, at=17):
    """Record `at` turns to NaN and Inf in `normalise`."""
    import ml_dtypes

    quiet = np.errstate(all="ignore")(normalise)
    pipeline = fl.source(range(42)).shuffle().map(photo).map(functools.partial(quiet, at=at))
    pipeline = pipeline.random_map(augment).batch(8, tail="pad", mask="valid")
    return pipeline.map(lambda batch: {**batch, "half": batch["image"].astype(ml_dtypes.bfloat16)})


def lumpy():
    return (
        fl.source(range(10**6)).map(lambda index: pause(index, 0.6 if index % 100 == 0 else 0.001)).batch(2)
    )


@dataclasses.dataclass
class Sample:
    index: int
    price: float


def awkward():
    """A missing value that is filled in, a real NaN, lazy images, and values that cannot be looked into."""
    from PIL import Image

    jpeg = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)).save(jpeg, "JPEG")

    def load(index):
        sample = Sample(index, np.nan if index == 1 else 2.0 - index)
        return {"sample": sample, "image": Image.open(io.BytesIO(jpeg.getvalue())), "other": object()}

    def impute(record):
        record["image"].thumbnail((8 + record["sample"].index,) * 2)
        return {"image": record["image"], "price": np.nan_to_num(record["sample"].price, nan=1.0)}

    def logarithm(record):
        with np.errstate(all="ignore"):
            return {
                **record,
                "price": np.log(record["price"] + 0.5),
                "tokens": list(np.arange(300)),
                "note": None,
            }

    def columns(rows):
        return {key: [row[key] for row in rows] for key in rows[0]}

    return fl.source(range(4)).map(load).map(impute).map(logarithm).batch(4, collate=columns)
