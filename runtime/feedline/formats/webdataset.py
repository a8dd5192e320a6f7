"""WebDataset: tar archives in which neighbouring files with one stem make a record."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from feedline.errors import BadRecordError, ConfigError, DataError
from feedline.extras import require_extra
from feedline.formats import npy, tar
from feedline.formats.chained import ChainedFormat
from feedline.formats.compression import SUFFIX
from feedline.formats.files import File
from feedline.formats.framing import Raw
from feedline.formats.json_values import parse_json
from feedline.formats.limits import MAX_PIXELS, MAX_RECORD_BYTES, too_large
from feedline.formats.listing import Paths, StorageOptions, list_files
from feedline.formats.pixels import IMAGE_EXTENSIONS, decode_image
from feedline.formats.splitting import split
from feedline.pipeline.arguments import whole_number
from feedline.pipeline.builder import Pipeline, from_shards
from feedline.pipeline.skipping import MAX_ERRORS, OnError, skip_limit

_NAMES = re.compile(rf"\.(tar({SUFFIX})?|tgz)$", re.IGNORECASE)
_METADATA = re.compile(r"(\./)?(__[^/]*__($|/)|__MACOSX/)")
_MEMBER_OVERHEAD_BYTES = 512

Decoders = dict[str, Callable[[bytes], Any]]


def read_webdataset(
    paths: Paths,
    *,
    decode: bool = False,
    nested: bool = False,
    count_records: bool = False,
    on_error: OnError = "raise",
    max_errors: int = MAX_ERRORS,
    max_record_bytes: int = MAX_RECORD_BYTES,
    max_pixels: int = MAX_PIXELS,
    storage_options: StorageOptions = None,
) -> Pipeline:
    """A stream of dicts, with the stem as `"__key__"` and each file's bytes under its extension.

    `decode=True` turns images, `cls`, `txt`, `json` and `npy` into values. `nested=True` is for members
    that are tar archives themselves.
    """
    limit = skip_limit(on_error, max_errors)
    decoders = _decoders(whole_number("max_pixels", max_pixels, 1)) if decode else {}
    format = WebDataset(decoders, max_record_bytes, nested)
    files = list_files(paths, _NAMES, storage_options)
    if empty := next((file for file in files if not file.size), None):
        raise DataError(f"{empty.name} is truncated: it has no bytes, and even an empty tar archive has some")
    return from_shards(split(format, files, count_records), limit)


class _Sample:
    __slots__ = ("key", "parts", "size")

    def __init__(self, key: str) -> None:
        self.key = key
        self.parts: list[tuple[str, bytes | None]] = []
        self.size = 0

    def __len__(self) -> int:
        return self.size


class WebDataset(ChainedFormat):
    name = "read_webdataset"

    def __init__(self, decoders: Decoders, max_record_bytes: int, nested: bool) -> None:
        super().__init__(max_record_bytes, nested)
        self._decoders = decoders

    def headers(self, data: bytes, offset: int) -> Iterator[int]:
        return tar.headers(data, offset)

    def records(self, file: File, offset: int = 0, line: int = 1) -> Iterator[Raw]:
        start, sample = offset, None
        for member in tar.members(self.open(file, offset), file.name, offset, self.max_record_bytes):
            folder, slash, base = member.name.rpartition("/")
            stem, dot, extension = base.partition(".")
            if not (stem and dot) or _METADATA.match(member.name):
                continue
            if sample is None or sample.key != folder + slash + stem:
                if sample is not None:
                    yield start, 0, sample
                start, sample = member.offset, _Sample(folder + slash + stem)
            sample.parts.append((extension.lower(), member.data))
            sample.size += max(len(member.data or b""), _MEMBER_OVERHEAD_BYTES)
            if sample.size > self.max_record_bytes:
                raise too_large(self.where(file, start, 0), self.max_record_bytes)
        if sample is not None:
            yield start, 0, sample

    def parse(self, file: File, raw: Raw) -> dict[str, Any]:
        key = raw[2].key
        record: dict[str, Any] = {"__key__": key}
        for extension, data in raw[2].parts:
            if extension in record:
                raise BadRecordError(f"{key}.{extension} is in the archive twice")
            if data is None:
                raise BadRecordError(
                    f"{key}.{extension} is a link or a sparse file. Write the archive with "
                    "tar --dereference --hard-dereference"
                )
            try:
                record[extension] = self._decoders.get(extension.rpartition(".")[2], bytes)(data)
            except ConfigError:
                raise
            except ValueError as error:
                raise BadRecordError(f"{key}.{extension}: {error}") from None
        return record


def _decoders(max_pixels: int) -> Decoders:
    def image(data: bytes) -> Any:
        require_extra("images", "PIL", "Decoding an image")
        return decode_image(data, max_pixels)

    return {
        **dict.fromkeys(IMAGE_EXTENSIONS, image),
        **dict.fromkeys(("cls", "cls2", "index"), int),
        **dict.fromkeys(("txt", "text"), lambda data: data.decode("utf-8-sig")),
        "json": lambda data: parse_json(data.decode("utf-8-sig")),
        "npy": npy.load,
    }
