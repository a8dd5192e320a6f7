"""A cheap checksum of any record, the same in every process. Saved states hold these, so it is frozen."""

import itertools
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

_BYTES = 4096
_ITEMS = 64


def digest(value: Any, previous: int = 0, depth: int = 4) -> int:
    """It looks at the start of what is large, and not at all into classes that it does not know."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return zlib.crc32(value[:_BYTES].encode(errors="surrogatepass"), previous)
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value[:_BYTES], previous)
    if isinstance(value, int):
        return zlib.crc32(b"%x;" % value, previous)
    if isinstance(value, float):
        return zlib.crc32(value.hex().encode(), previous)
    if isinstance(value, Mapping):
        # Sorted, since a dict that was built from a set has another order in each process.
        parts = sorted(digest(item, 0, depth) for item in value.items()) if depth else []
        return zlib.crc32(b"".join(part.to_bytes(4, "little") for part in parts), previous)
    if isinstance(value, list | tuple | range):
        for item in itertools.islice(value, _ITEMS if depth else 0):
            previous = digest(item, previous, depth - 1)
        return previous
    if fields := getattr(value, "__dataclass_fields__", None):
        return digest([getattr(value, name, None) for name in fields], previous, depth)
    return zlib.crc32(_array_bytes(value), previous)


def _array_bytes(value: Any) -> bytes:
    if not hasattr(value, "__array__"):
        return b"?"
    try:
        array = np.asarray(value)
    except Exception:  # on a GPU, say
        return b"?"
    return b"?" if array.dtype.hasobject else array.flat[: _BYTES // 8].tobytes()
