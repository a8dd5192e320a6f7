"""From an image file's bytes to upright RGB."""

import io

import numpy as np

from feedline.devices.device import Array
from feedline.errors import BadRecordError

IMAGE_EXTENSIONS = (
    *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "avif"),
    *("ppm", "pgm", "pbm", "pnm"),
)
# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")


def decode_image(data: bytes, max_pixels: int) -> Array:
    """Height, width and 3 channels of uint8."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    try:
        with Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > max_pixels:
                raise ValueError(f"{image.width} x {image.height} is more than max_pixels={max_pixels}")
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit grey to white.
                grey = (np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8)
                return np.stack([grey] * 3, axis=-1)
            if image.mode == "P" and "transparency" in image.info:
                return np.array(image.convert("RGBA").convert("RGB"))
            return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    except UnidentifiedImageError:
        raise BadRecordError(f"not an image of a known kind ({', '.join(_FORMATS)})") from None
    except MemoryError:
        raise
    except Exception as error:
        # The bytes are in memory, so whatever a decoder raises is about them.
        raise BadRecordError(f"the image cannot be decoded: {error}") from None
