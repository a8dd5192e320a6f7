"""The input pipeline: scikit-learn's 8x8 images of handwritten digits, with random augmentation."""

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

import feedline as fl

TEST_RECORDS = 360

Record = dict[str, np.ndarray]


class Digits:
    """An ordinary map-style dataset, as you would write it for PyTorch."""

    def __init__(self, *, test: bool = False) -> None:
        digits = load_digits()
        split = np.random.default_rng(0).permutation(len(digits.images))
        chosen = split[:TEST_RECORDS] if test else split[TEST_RECORDS:]
        self.images = (digits.images[chosen] / 16).astype(np.float32)
        self.labels = digits.target[chosen].astype(np.int32)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Record:
        return {"id": np.array(index, np.int32), "image": self.images[index], "label": self.labels[index]}


def augment(record: Record, rng: np.random.Generator) -> Record:
    """Turn the image by up to 10 degrees, and move it by up to half a pixel."""
    angle = np.radians(rng.uniform(-10, 10))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    centre = np.full(2, 3.5)
    offset = centre - rotation @ centre + rng.uniform(-0.5, 0.5, 2)
    image = ndimage.affine_transform(record["image"], rotation, offset, order=1, mode="grid-constant")
    return {**record, "image": image}


def train(*, batch_size: int = 64) -> fl.Pipeline:
    # 1,437 records do not fill the last batch, so it is padded, and "valid" marks the real rows.
    return fl.source(Digits()).shuffle().random_map(augment).batch(batch_size, tail="pad", mask="valid")
