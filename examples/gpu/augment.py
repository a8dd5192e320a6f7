"""Crop, flip and normalise whole batches on a worker's GPU. With device="cpu", the same code runs on NumPy.

feedline bench augment:train --params '{"device": "cuda"}'
"""

from typing import Any

import numpy as np

import feedline as fl

SIDE, CROP = 64, 56
MEAN = np.array([123.7, 116.3, 103.5], np.float32)
SCALE = 1 / np.array([58.4, 57.1, 57.4], np.float32)

Batch = dict[str, Any]


def crop_and_flip(batch: Batch, rng: np.random.Generator) -> Batch:
    """The few random numbers are drawn on the host, so they are the same on every device."""
    count = len(batch["image"])
    top, left = rng.integers(0, SIDE - CROP + 1, (2, count, 1))
    offsets = np.arange(CROP)
    rows = top + offsets
    columns = left + np.where(rng.random((count, 1)) < 0.5, offsets, offsets[::-1])
    images = batch["image"][np.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
    return {**batch, "image": images}


def normalise(batch: Batch) -> Batch:
    images = batch["image"].astype(np.float32)
    # `like` makes the constants where the images are.
    return {**batch, "image": (images - np.asarray(MEAN, like=images)) * np.asarray(SCALE, like=images)}


def train(*, device: str = "cuda", batch_size: int = 256) -> fl.Pipeline:
    rng = np.random.default_rng(0)  # noise stands in for your decoded images
    data = {
        "image": rng.integers(0, 256, (2048, SIDE, SIDE, 3), np.uint8),
        "label": rng.integers(0, 10, 2048),
    }
    return (
        fl.source(data)
        .shuffle()
        .batch(batch_size, tail="drop")
        .to(device)
        .random_map(crop_and_flip, pure=True)
        .map(normalise, pure=True)
    )
