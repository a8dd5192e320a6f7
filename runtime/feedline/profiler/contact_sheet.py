"""A batch's images side by side, each under its record's number."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from feedline.devices.device import Array
from feedline.errors import ConfigError
from feedline.extras import require_extra
from feedline.profiler.tensors import Field

_TILE = 128
_CAPTION = 14
_GAP = 4
_CHANNELS = (1, 3, 4)
_NOT_FINITE = (255, 0, 255)


def find_images(fields: Mapping[str, Field], rows: int) -> list[Array]:
    """The largest field that has an image for each row, as (height, width, channels)."""
    candidates = []
    for field in fields.values():
        whole = field.arrays.get(None)
        images = list(field.arrays.values()) if whole is None else list(whole) if whole.ndim > 2 else []
        if len(images) == rows and all(map(_is_image, images)):
            candidates.append(images)
    if not candidates:
        raise ConfigError(
            "the batch has no images: no field is (rows, height, width), with or without channels"
        )
    return [_channels_last(image) for image in max(candidates, key=lambda each: sum(i.size for i in each))]


def _is_image(array: Array) -> bool:
    coloured = array.ndim == 3 and (array.shape[0] in _CHANNELS or array.shape[2] in _CHANNELS)
    return array.size > 0 and array.dtype.kind not in "OUSMmc" and (array.ndim == 2 or coloured)


def _channels_last(image: Array) -> Array:
    if image.ndim == 2:
        return image[..., None]
    return image if image.shape[2] in _CHANNELS else np.moveaxis(image, 0, 2)


def save_contact_sheet(path: Path, images: Sequence[Array], captions: Sequence[str]) -> None:
    require_extra("images", "PIL", "A contact sheet")
    from PIL import Image, ImageDraw

    columns = math.ceil(math.sqrt(len(images)))
    width, height = _TILE + _GAP, _TILE + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (columns * width + _GAP, math.ceil(len(images) / columns) * height + _GAP), "white"
    )
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        left, top = _GAP + index % columns * width, _GAP + index // columns * height
        scale = _TILE / max(image.shape[:2])
        size = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
        sheet.paste(
            Image.fromarray(_to_rgb(image)).resize(size, Image.Resampling.BOX), (left, top + _CAPTION)
        )
        ImageDraw.Draw(sheet).text((left, top), caption, "black")
    try:
        sheet.save(path)
    except ValueError as error:
        raise ConfigError(f"cannot save the contact sheet as {path}: {error}") from None


def _to_rgb(image: Array) -> Array:
    """Anything but uint8 is stretched to the image's own range, so that one outlier blanks no other."""
    values = np.broadcast_to(image[..., :3], (*image.shape[:2], 3))
    if image.dtype == np.uint8:
        return np.ascontiguousarray(values)
    values = values.astype(np.float64)
    finite = np.isfinite(values)
    low, high = (values[finite].min(), values[finite].max()) if finite.any() else (0.0, 1.0)
    pixels: Array = (255 * (np.where(finite, values, low) - low) / ((high - low) or 1)).astype(np.uint8)
    pixels[~finite.all(axis=2)] = _NOT_FINITE
    return pixels
