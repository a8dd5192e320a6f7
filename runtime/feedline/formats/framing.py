"""What formats have in common whose records follow one another: JSON Lines, CSV, tar and TFRecord."""

import io
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from feedline.errors import DataError
from feedline.formats.compression import Codec, decompress, find_codec
from feedline.formats.files import File, map_files
from feedline.formats.identity import spread
from feedline.pipeline.arguments import whole_number
from feedline.pipeline.fingerprint import Fingerprint

Raw = tuple[int, int, Any]
"""A record that is not parsed: its offset in the file's content, its line (0 if not known), and its data,
whose `len` is its size in bytes."""

SAMPLED_FILES = 8

_BUFFER_BYTES = 64 << 10
_RUN_BYTES = 128 << 10
_RUN_RECORDS = 2048
_SAMPLED_RECORDS = 1000
_SAMPLED_BYTES = 1 << 20


class Format(ABC):
    """A file's content is its bytes, decompressed, and for text in UTF-8. Offsets count the content."""

    name: str
    finds_records = False
    """Whether `first_at` works."""

    def __init__(self, max_record_bytes: int) -> None:
        self.max_record_bytes = whole_number("max_record_bytes", max_record_bytes, 1)

    @abstractmethod
    def records(self, file: File, offset: int = 0, line: int = 1) -> Iterator[Raw]:
        """The records from the file's start, or from that of a record. Blank lines and the like are none."""

    @abstractmethod
    def parse(self, file: File, raw: Raw) -> Any: ...

    def first_at(self, file: File, offset: int) -> int:
        """Where to begin, to get exactly the records that start at `offset` or later. For plain files."""
        raise NotImplementedError

    def confirm_cut(self, file: File, offset: int, first: int) -> None:  # noqa: B027
        """Raise unless the piece that starts at `offset` begins with the record at `first`."""

    def where(self, file: File, offset: int, line: int) -> str:
        return f"{file.name}, offset {offset}"

    def options(self) -> Fingerprint:
        """The arguments that decide which records there are."""
        return {}

    def codec(self, file: File) -> Codec | None:
        return find_codec(file, file.head())

    def is_plain(self, file: File) -> bool:
        """Whether the content is the file's very bytes, so that reading can begin anywhere."""
        return self.codec(file) is None

    def chunks(self, file: File) -> Iterator[bytes]:
        """The whole content."""
        if codec := self.codec(file):
            return decompress(file, codec, self.max_record_bytes)
        stream = file.open()
        return iter(lambda: stream.read(_BUFFER_BYTES), b"")

    def open(self, file: File, offset: int) -> io.BufferedReader:
        if self.is_plain(file):
            stream = file.open()
            stream.seek(offset)
            return io.BufferedReader(stream, _BUFFER_BYTES)
        return io.BufferedReader(_Chunks(self.chunks(file), offset), _BUFFER_BYTES)

    def fit(self, files: Sequence[File], most_bytes: int) -> bool:
        """Whether the files' content is no more than that. It reads no further than it must."""
        if sum(file.size for file in files) > most_bytes:
            return False
        lock, total = threading.Lock(), 0

        def measure(file: File) -> None:
            nonlocal total
            for size in [file.size] if self.is_plain(file) else map(len, self.chunks(file)):
                with lock:
                    total += size
                if total > most_bytes:
                    return

        map_files(measure, files)
        return total <= most_bytes

    def sample(self, files: Sequence[File]) -> list[tuple[File, Raw]]:
        """The first records of a few files. How lanes share files depends on it, so it is frozen."""
        chosen = spread([file for file in files if file.size], SAMPLED_FILES)
        found = map_files(lambda file: [(file, raw) for raw in self.stretch(file, 0)], chosen)
        return [pair for pairs in found for pair in pairs]

    def stretch(self, file: File, offset: int) -> Iterator[Raw]:
        """A few records, from `offset` on. It ends at damage, which the lane that comes to it reports."""
        with suppress(DataError):
            records = self.records(file, self.first_at(file, offset), 0) if offset else self.records(file)
            for count, raw in enumerate(records, 1):
                yield raw
                if count == _SAMPLED_RECORDS or raw[0] - offset > _SAMPLED_BYTES:
                    return


def in_runs(records: Iterable[Raw]) -> Iterator[list[Raw]]:
    """Records in small lists. Those before a damaged place come out before its error."""
    run: list[Raw] = []
    try:
        for raw in records:
            run.append(raw)
            if len(run) == _RUN_RECORDS or raw[0] + len(raw[2]) - run[0][0] >= _RUN_BYTES:
                yield run
                run = []
    except DataError:
        if run:
            yield run
        raise
    if run:
        yield run


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes], skip: int) -> None:
        self._chunks = chunks
        self._skip = skip
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            if (chunk := next(self._chunks, None)) is None:
                return 0
            self._rest = memoryview(chunk)[self._skip :]
            self._skip = max(0, self._skip - len(chunk))
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count
