"""Files of lines, in whatever encoding and with whatever line ends."""

import codecs
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from feedline.errors import BadRecordError, ConfigError, DataError
from feedline.formats.files import BLOCK_BYTES, File, LocalFile
from feedline.formats.framing import Format, Raw
from feedline.formats.limits import too_large
from feedline.pipeline.fingerprint import Fingerprint

_READ_BYTES = 32 << 10
_MAX_BYTES_TO_COUNT_LINES = 64 << 20
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class TextFormat(Format):
    def __init__(self, encoding: str, max_record_bytes: int) -> None:
        super().__init__(max_record_bytes)
        try:
            "".encode(encoding)
        except (LookupError, TypeError):
            raise ConfigError(f"encoding must name a text encoding, not {encoding!r}") from None
        self._encoding = codecs.lookup(encoding).name.removesuffix("-sig")

    def options(self) -> Fingerprint:
        return {"encoding": self._encoding}

    def is_plain(self, file: File) -> bool:
        return super().is_plain(file) and self._encoding_of(file, file.head()) == "utf-8"

    def chunks(self, file: File) -> Iterator[bytes]:
        chunks, head = super().chunks(file), b""
        while len(head) < len(codecs.BOM_UTF32) and (chunk := next(chunks, None)) is not None:
            head += chunk
        chunks, encoding = itertools.chain([head], chunks), self._encoding_of(file, head)
        try:
            yield from chunks if encoding == "utf-8" else map(str.encode, codecs.iterdecode(chunks, encoding))
        except UnicodeError as error:
            raise DataError(f"{file.name} is truncated, or is not {encoding}: {error}") from None

    def lines(self, file: File, offset: int, line: int) -> Iterator[Raw]:
        """Every line, with its end if it has one. They are not numbered if `line` is 0."""
        stream, pending, pending_bytes = self.open(file, offset), list[bytes](), 0
        while (block := stream.read1(_READ_BYTES)) or pending_bytes:
            # A CR at the very end may be half of a CRLF.
            end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
            if block and not end:
                pending.append(block)
                pending_bytes += len(block)
                if pending_bytes > self.max_record_bytes:
                    raise too_large(self.where(file, offset, line), self.max_record_bytes)
                continue
            lines = b"".join([*pending, block[:end]]).splitlines(keepends=True)
            pending, pending_bytes = [block[end:]], len(block) - end
            offsets = list(itertools.accumulate(map(len, lines), initial=offset))
            if not offset:
                lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            found = zip(offsets, itertools.count(line, 1 if line else 0), lines, strict=False)
            yield from found if offsets[-1] - offset <= self.max_record_bytes else self._limited(file, found)
            offset, line = offsets[-1], line and line + len(lines)

    def where(self, file: File, offset: int, line: int) -> str:
        if not line and offset <= (_MAX_BYTES_TO_COUNT_LINES if isinstance(file, LocalFile) else BLOCK_BYTES):
            before = file.read(0, offset)
            line = 1 + before.count(b"\n") + before.count(b"\r") - before.count(b"\r\n")
        return f"{file.name}, line {line}" if line else super().where(file, offset, line)

    def _limited(self, file: File, lines: Iterator[Raw]) -> Iterator[Raw]:
        for raw in lines:
            if len(raw[2]) > self.max_record_bytes:
                raise too_large(self.where(file, *raw[:2]), self.max_record_bytes)
            yield raw

    def _encoding_of(self, file: File, head: bytes) -> str:
        if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
            return marked
        if self._encoding == "utf-8" and b"\0" in head[:4]:
            raise DataError(
                f"{file.name} is not UTF-8 text. If it is UTF-16 with no byte-order mark, pass "
                'encoding="utf-16-le" or "utf-16-be"'
            )
        return self._encoding


def decode(data: bytes) -> str:
    try:
        # Joining files leaves their byte-order marks at the starts of lines.
        return data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise BadRecordError(
            f"byte {data[error.start]:#04x} is not UTF-8. If the file has another encoding, name it, "
            'as in encoding="cp1252"'
        ) from None


def is_ended(line: bytes) -> bool:
    return line.endswith((b"\n", b"\r"))


def spell(kind: Any) -> str:
    """A type as a user would write it."""
    return str(kind if get_args(kind) else kind.__name__)


def checked_types(types: Mapping[str, Any] | None, allowed: tuple[Any, ...]) -> dict[str, Any]:
    if types is not None and not (isinstance(types, Mapping) and all(t in allowed for t in types.values())):
        names = ", ".join(map(spell, allowed))
        raise ConfigError(f"types must map each name to one of {names}, not be {types!r}")
    return dict(types or {})
