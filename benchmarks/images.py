"""JPEGs of a photo's size, and what training does to each."""

import io

import numpy as np
from PIL import Image

WIDTH, HEIGHT, CROP = 500, 375, 224


def jpegs(count: int = 32) -> list[bytes]:
    rng = np.random.default_rng(0)

    def jpeg() -> bytes:
        coarse = Image.fromarray(rng.integers(256, size=(HEIGHT // 4, WIDTH // 4, 3), dtype=np.uint8))
        coarse.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC).save(
            buffer := io.BytesIO(), "JPEG", quality=90
        )
        return buffer.getvalue()

    return [jpeg() for _ in range(count)]


def crop_and_flip(jpeg: bytes, rng: np.random.Generator) -> np.ndarray:
    image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    side = int(rng.integers(CROP, image.height))
    left, top = int(rng.integers(image.width - side)), int(rng.integers(image.height - side))
    image = image.resize((CROP, CROP), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
    if rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.array(image)
