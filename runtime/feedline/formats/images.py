"""Images in a folder for each class."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from feedline.errors import BadRecordError, ConfigError
from feedline.extras import require_extra
from feedline.formats.columns import checked_names
from feedline.formats.files import File
from feedline.formats.identity import identify
from feedline.formats.limits import MAX_PIXELS, MAX_RECORD_BYTES
from feedline.formats.listing import Found, Paths, StorageOptions, find
from feedline.formats.pixels import IMAGE_EXTENSIONS, decode_image
from feedline.pipeline.arguments import whole_number
from feedline.pipeline.builder import Pipeline, from_source
from feedline.pipeline.fingerprint import Fingerprint
from feedline.pipeline.skipping import MAX_ERRORS, OnError, skip_limit
from feedline.pipeline.sources import Source

log = logging.getLogger("feedline")

_NAMES = re.compile(rf"\.({'|'.join(IMAGE_EXTENSIONS)})$", re.IGNORECASE)


def read_images(
    paths: Paths,
    *,
    classes: Sequence[str] | None = None,
    decode: bool = True,
    on_error: OnError = "raise",
    max_errors: int = MAX_ERRORS,
    max_record_bytes: int = MAX_RECORD_BYTES,
    max_pixels: int = MAX_PIXELS,
    storage_options: StorageOptions = None,
) -> Pipeline:
    """An indexed source of `{"image": upright RGB, "label": int}`.

    A label is the place of the image's folder in `classes`, by default the folders' sorted names.
    `decode=False` leaves each image as its file's bytes.
    """
    limit = skip_limit(on_error, max_errors)
    if decode:
        require_extra("images", "PIL", "read_images")
    source = Images(
        [pair for found in find(paths, _NAMES, storage_options) for pair in _classified(found)],
        checked_names("classes", classes),
        whole_number("max_record_bytes", max_record_bytes, 1),
        whole_number("max_pixels", max_pixels, 1) if decode else None,
    )
    return from_source(source, limit)


class Images(Source):
    def __init__(
        self,
        images: list[tuple[File, str]],
        classes: list[str] | None,
        max_record_bytes: int,
        max_pixels: int | None,
    ) -> None:
        if not images:
            raise ConfigError("read_images found files, but none has the extension of an image")
        super().__init__(None, len(images), pure=True)
        self.name = "read_images"
        self.classes = classes or sorted({name for _, name in images})
        labels = {name: label for label, name in enumerate(self.classes)}
        if stray := next((file for file, name in images if name not in labels), None):
            raise ConfigError(f"{stray.name} is in a folder that classes does not name")
        self._files = [file for file, _ in images]
        self._labels = [labels[name] for _, name in images]
        self._max_record_bytes = max_record_bytes
        self._max_pixels = max_pixels
        self._identity = identify(self._files)

    def read(self, record: int) -> dict[str, Any]:
        file = self._files[record]
        if file.size > self._max_record_bytes:
            raise BadRecordError(f"the file is larger than max_record_bytes={self._max_record_bytes}")
        data = file.read_often(0, file.size)
        image = data if self._max_pixels is None else decode_image(data, self._max_pixels)
        return {"image": image, "label": self._labels[record]}

    def where(self, record: int) -> str:
        return self._files[record].name

    def fingerprint(self) -> Fingerprint:
        return {"format": self.name, **self._identity}


def _classified(found: Found) -> list[tuple[File, str]]:
    """Below a folder, the class is the first folder on the way. Otherwise it is the image's own."""
    if found.folder is None:
        return [(file, file.name.split("/")[-2]) for file in found.files if _NAMES.search(file.name)]
    parts = [(file, *file.name.removeprefix(found.folder).partition("/")) for file in found.files]
    images = [(file, name) for file, name, slash, _ in parts if slash]
    if not images:
        raise ConfigError(
            f"{found.folder} has images, but no folder for each class. To read them as one class, "
            f"pass the glob {found.folder}*"
        )
    if loose := len(parts) - len(images):
        log.warning(
            "read_images leaves out %d images of %s that are in no class's folder", loose, found.folder
        )
    return images
