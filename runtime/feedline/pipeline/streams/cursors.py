"""A lane's cursor as text, which is how it travels and is saved."""

import json
import zlib
from typing import Any, NamedTuple

from feedline.errors import StateError

_encode = json.JSONEncoder(separators=(",", ":")).encode


class LaneCursor(NamedTuple):
    row: int
    """How many of the lane's rows lie before it."""
    mixed: int
    """How many rows of a mix's schedule it depends on."""
    saved: Any

    def __str__(self) -> str:
        text = _encode(self)
        return f"{zlib.crc32(text.encode()):08x}{text}"

    @classmethod
    def parse(cls, text: str) -> "LaneCursor":
        try:
            if int(text[:8], 16) != zlib.crc32(text[8:].encode()):
                raise ValueError("its checksum is wrong")
            row, mixed, saved = json.loads(text[8:])
            return cls(int(row), int(mixed), saved)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise StateError(f"a lane's cursor is damaged: {error}") from None
