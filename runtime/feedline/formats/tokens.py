"""Flat files of token ids, in windows."""

import functools
import itertools
import mmap
import re
from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from feedline.devices.device import Array
from feedline.errors import ConfigError, DataError
from feedline.formats import npy
from feedline.formats.compression import SUFFIX
from feedline.formats.files import File, LocalFile, map_files
from feedline.formats.identity import identify
from feedline.formats.listing import Paths, StorageOptions, list_files
from feedline.pipeline.arguments import whole_number
from feedline.pipeline.builder import Pipeline, from_source
from feedline.pipeline.fingerprint import Fingerprint
from feedline.pipeline.skipping import MAX_ERRORS, OnError, skip_limit
from feedline.pipeline.sources import Source
from feedline.pipeline.transient import with_retries

_NAMES = re.compile(r"\.(bin|npy|tokens)$", re.IGNORECASE)
# Each map holds a descriptor. With more files than this, maps would be made and dropped for every window.
_MAX_MAPPED_FILES = 128


def read_tokens(
    paths: Paths,
    length: int,
    *,
    dtype: DTypeLike | None = None,
    stride: int | None = None,
    on_error: OnError = "raise",
    max_errors: int = MAX_ERRORS,
    storage_options: StorageOptions = None,
) -> Pipeline:
    """An indexed source of arrays of `length` tokens, one beginning every `stride` tokens of each file.

    `stride` is `length` by default. A flat file needs `dtype`, and a `.npy` file knows its own.
    """
    limit, length = skip_limit(on_error, max_errors), whole_number("length", length, 1)
    stride = length if stride is None else whole_number("stride", stride, 1)
    inspect = functools.partial(_inspect, dtype=_checked_dtype(dtype))
    return from_source(
        Tokens(map_files(inspect, list_files(paths, _NAMES, storage_options)), length, stride), limit
    )


class _TokenFile(NamedTuple):
    file: File
    dtype: np.dtype[Any]
    offset: int

    @property
    def tokens(self) -> int:
        return (self.file.size - self.offset) // self.dtype.itemsize


class Tokens(Source):
    def __init__(self, files: list[_TokenFile], length: int, stride: int) -> None:
        self._dtype = files[0].dtype.newbyteorder("=")
        for each in files:
            if each.dtype.newbyteorder("=") != self._dtype:
                raise DataError(
                    f"{each.file.name} holds {each.dtype}, but {files[0].file.name} {self._dtype}"
                )
        windows = (max(0, (each.tokens - length) // stride + 1) for each in files)
        self._starts = list(itertools.accumulate(windows, initial=0))
        if not self._starts[-1]:
            longest = max(each.tokens for each in files)
            raise ConfigError(f"length is {length}, but the longest file has only {longest} tokens")
        super().__init__(None, self._starts[-1], pure=True)
        self.name = "read_tokens"
        self._files = files
        self._length = length
        self._stride = stride
        self._identity = identify([each.file for each in files])
        self._maps: dict[File, mmap.mmap] = {}

    def read(self, record: int) -> Array:
        (file, dtype, _), offset = self._locate(record)
        count = self._length * dtype.itemsize
        if isinstance(file, LocalFile) and len(self._files) <= _MAX_MAPPED_FILES:
            # To touch a map beyond the end of a file that has shrunk would kill the process.
            file.verify()
            data = self._map(file)[offset : offset + count]
        else:
            data = file.read_often(offset, count)
        return np.frombuffer(data, dtype).astype(self._dtype)

    def where(self, record: int) -> str:
        tokens, offset = self._locate(record)
        return f"{tokens.file.name}, offset {offset}"

    def fingerprint(self) -> Fingerprint:
        own: Fingerprint = {"length": self._length, "stride": self._stride, "dtype": self._dtype.name}
        return {"format": self.name, **self._identity, **own}

    def _locate(self, record: int) -> tuple[_TokenFile, int]:
        index = bisect_right(self._starts, record) - 1
        tokens = self._files[index]
        return tokens, tokens.offset + (record - self._starts[index]) * self._stride * tokens.dtype.itemsize

    def _map(self, file: File) -> mmap.mmap:
        if file not in self._maps:
            with with_retries(lambda: open(file.name, "rb")) as opened:
                self._maps[file] = mmap.mmap(opened.fileno(), file.size, access=mmap.ACCESS_READ)
        return self._maps[file]


def _checked_dtype(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    try:
        if dtype is None or np.dtype(dtype).kind in "iu":
            return None if dtype is None else np.dtype(dtype)
    except TypeError:
        pass
    raise ConfigError(f'dtype must be a type of integer, such as "uint16", not {dtype!r}')


def _inspect(file: File, dtype: np.dtype[Any] | None) -> _TokenFile:
    if re.search(rf"({SUFFIX}|\.npz)$", file.name, re.IGNORECASE):
        raise ConfigError(f"{file.name} is compressed, so its windows cannot be read in any order; unpack it")
    head = file.read_often(0, npy.MAX_HEADER_BYTES)
    if head.startswith(npy.MAGIC):
        return _inspect_npy(file, head, dtype)
    if dtype is None:
        raise ConfigError(f'{file.name} does not say how wide its tokens are. Pass dtype, such as "uint16"')
    if file.size % dtype.itemsize:
        raise DataError(f"{file.name} is truncated, or is not {dtype}: it has {file.size} bytes")
    return _TokenFile(file, dtype, 0)


def _inspect_npy(file: File, head: bytes, dtype: np.dtype[Any] | None) -> _TokenFile:
    try:
        header = npy.read_header(head, file.size)
    except ValueError as error:
        raise DataError(f"{file.name}: {error}") from None
    if header.dtype.kind not in "iu" or (dtype is not None and header.dtype.name != dtype.name):
        raise DataError(f"{file.name} holds {header.dtype}, not {'integers' if dtype is None else dtype}")
    if header.fortran_order and len(header.shape) > 1:
        raise DataError(f"{file.name} is stored column by column; save np.ascontiguousarray of it")
    return _TokenFile(file, header.dtype, header.offset)
