"""A listed file, on disk or behind a URL. A read gives the bytes that it had when listed, or an error."""

import functools
import io
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from feedline.errors import DataError
from feedline.pipeline.transient import is_transient, with_retries

T = TypeVar("T")

BLOCK_BYTES = 2 << 20
"""How much of a remote file one request brings, when it is read from front to back."""

_HEAD_BYTES = 512
_THREADS = 32
_RECENT_BLOCKS = 16
_RECHECK_SECONDS = 5.0
_LARGEST_WITHOUT_RANGES = 16 << 20


class File(ABC):
    __slots__ = ("name", "size", "version")

    def __init__(self, name: str, size: int, version: object) -> None:
        self.name = name
        self.size = size
        self.version = version

    @abstractmethod
    def read(self, offset: int, count: int) -> bytes:
        """`count` bytes, or as many as there are."""

    def read_often(self, offset: int, count: int) -> bytes:
        """Like `read`, for the small reads of an indexed source. It may notice a change a little later."""
        return self.read(offset, count)

    def head(self) -> bytes:
        """Enough to tell what kind of file this is."""
        return self.read(0, _HEAD_BYTES)

    def open(self, *, ahead: bool = True) -> io.RawIOBase:
        """A seekable stream that holds no descriptor. `ahead` says that it will be read in order."""
        return _Stream(self.size, self.read)

    def _require_unchanged(self, size: int, version: object) -> None:
        if size != self.size:
            raise self._changed(f"it had {self.size} bytes and now has {size}") from None
        if version != self.version and None not in (version, self.version):
            raise self._changed("it was written again") from None

    def _changed(self, how: str) -> DataError:
        return DataError(f"{self.name} has changed since the pipeline was built: {how}")


class LocalFile(File):
    __slots__ = ()

    def __init__(self, path: str) -> None:
        status = os.stat(path)
        super().__init__(path, status.st_size, status.st_mtime_ns)

    def read(self, offset: int, count: int) -> bytes:
        return with_retries(lambda: self._read(offset, max(0, min(count, self.size - offset))))

    def verify(self) -> None:
        try:
            status = with_retries(lambda: os.stat(self.name))
        except FileNotFoundError:
            raise self._changed("it is gone") from None
        self._require_unchanged(status.st_size, status.st_mtime_ns)

    def _read(self, offset: int, count: int) -> bytes:
        try:
            descriptor = os.open(self.name, os.O_RDONLY)
        except FileNotFoundError:
            raise self._changed("it is gone") from None
        try:
            data = os.pread(descriptor, count, offset)
            while len(data) < count and (more := os.pread(descriptor, count - len(data), offset + len(data))):
                data += more
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        self._require_unchanged(status.st_size, status.st_mtime_ns)
        return _require_whole(self, data, count)


class RemoteFile(File):
    __slots__ = ("_checked", "_filesystem", "_head", "_path")

    def __init__(self, name: str, filesystem: Any, path: str, info: Mapping[str, Any]) -> None:
        super().__init__(name, info["size"], _version(info))
        self._filesystem = filesystem
        self._path = path
        self._checked = time.monotonic()
        self._head: bytes | None = None

    def read(self, offset: int, count: int) -> bytes:
        return with_retries(lambda: self._read(offset, count, verify=True))

    def read_often(self, offset: int, count: int) -> bytes:
        is_due = time.monotonic() - self._checked > _RECHECK_SECONDS
        return with_retries(lambda: self._read(offset, count, verify=is_due))

    def head(self) -> bytes:
        if self._head is None:
            self._head = self.read_often(0, _HEAD_BYTES)
        return self._head

    def open(self, *, ahead: bool = True) -> io.RawIOBase:
        return _Stream(self.size, _ReadAhead(self).read if ahead else self.read)

    def _read(self, offset: int, count: int, verify: bool) -> bytes:
        count = min(count, self.size - offset)
        if count <= 0:
            return b""
        try:
            data: bytes = self._filesystem.cat_file(self._path, start=offset, end=offset + count)
        except Exception:
            # A range beyond the end of a file that has shrunk fails in each store's own way.
            self._verify()
            raise
        if verify or len(data) != count:
            self._verify()
        if len(data) > count:
            if self.size > _LARGEST_WITHOUT_RANGES:
                raise DataError(f"{self.name} is on a server that ignores requests for a range of bytes")
            data = data[offset : offset + count] if len(data) == self.size else b""
        return _require_whole(self, data, count)

    def _verify(self) -> None:
        self._filesystem.invalidate_cache(self._path)
        info = remote_info(self._filesystem, self._path)
        if info is None:
            raise self._changed("it is gone") from None
        self._require_unchanged(info["size"], _version(info))
        self._checked = time.monotonic()


def remote_info(filesystem: Any, path: str) -> Mapping[str, Any] | None:
    try:
        info: Mapping[str, Any] = filesystem.info(path)
    except FileNotFoundError as error:
        # Over HTTP, fsspec says "not found" whatever went wrong.
        if is_transient(error):
            raise
        return None
    return info


def map_files(function: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """`function` of each file, with the waits for remote ones overlapped."""
    if all(isinstance(file, LocalFile) for file in files):
        return [function(file) for file in files]
    return map_in_threads(function, files)


def map_in_threads(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    with ThreadPoolExecutor(_THREADS, "feedline-list") as pool:
        return list(pool.map(function, items))


def _version(info: Mapping[str, Any]) -> str | None:
    tag = info.get("ETag") or info.get("etag")
    return str(tag).strip('"') if tag else None


def _require_whole(file: File, data: bytes, count: int) -> bytes:
    if len(data) != count:
        raise ConnectionError(f"a read of {file.name} gave {len(data)} of {count} bytes")
    return data


class _Stream(io.RawIOBase):
    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._read = read
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        data = self._read(self._offset, self._size if size < 0 else size)
        self._offset += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _Blocks:
    """Fetches blocks in threads. Lanes that want the same one at about the same time share the request."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "feedline-read")
        self._lock = threading.Lock()
        self._held: weakref.WeakValueDictionary[tuple[File, int], Future[bytes]]
        self._held = weakref.WeakValueDictionary()
        self._recent: deque[Future[bytes]] = deque(maxlen=_RECENT_BLOCKS)

    def fetch(self, file: File, index: int) -> Future[bytes]:
        with self._lock:
            block = self._held.get((file, index))
            if block is None or (block.done() and block.exception()):
                block = self._pool.submit(file.read, index * BLOCK_BYTES, BLOCK_BYTES)
                self._held[file, index] = block
                self._recent.append(block)
            return block


@functools.cache
def _blocks_of(process: int) -> _Blocks:
    """By process, since threads do not survive a fork."""
    return _Blocks()


class _ReadAhead:
    """Holds the block that is being read, and has the next one on its way."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._index = -1
        self._blocks: list[Future[bytes]] = []

    def read(self, offset: int, count: int) -> bytes:
        parts, stop = [], min(offset + count, self._file.size)
        while offset < stop:
            index, start = divmod(offset, BLOCK_BYTES)
            if index != self._index:
                wanted = [each for each in (index, index + 1) if each * BLOCK_BYTES < self._file.size]
                self._blocks = [_blocks_of(os.getpid()).fetch(self._file, each) for each in wanted]
                self._index = index
            parts.append(self._blocks[0].result()[start : start + stop - offset])
            offset += len(parts[-1])
        return b"".join(parts)
