"""How lanes share files whose records follow one another. These rules are frozen, for saved states.

- A small dataset is counted, and so is a middling one whose records are too uneven to share by bytes.
  Sizes are then in records, and a piece is a range of them.
- Otherwise sizes are in bytes. Where reading can begin anywhere, a record belongs to the piece that holds
  its first byte.
- Where it cannot, the records are dealt to the pieces in proportion, so that each has some from the start.
"""

import functools
import itertools
import re
from bisect import bisect_right
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DataError
from feedline.formats.compression import SUFFIX
from feedline.formats.files import File, map_files
from feedline.formats.framing import Format, Raw, in_runs
from feedline.formats.identity import identify
from feedline.formats.scans import START, Place, SharedScans, scan
from feedline.pipeline.fingerprint import Fingerprint
from feedline.pipeline.shards import Mark, Piece, Shards, Slab

COUNTED_BYTES = 32 << 20
"""A dataset with at most this much content is counted."""

# How many times as much is counted, where sharing by bytes would cost more than about 1.5% of padding.
_COUNTED_IF_UNEVEN = 16
# The longest of 64 lanes is 2.4 standard deviations above their mean: 64 * (2.4 / 0.015) ** 2.
_RECORDS_PER_VARIANCE = 1_638_400
_USUAL_COMPRESSION = 4
_MANY_FILES = 16
_MAX_STRIPES = 16
# Each stripe of each of 64 lanes gains or loses a record at its ends, which must stay small beside it.
_RECORDS_PER_STRIPE = 64 * 128
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
# A piece smaller than this share of its file has enough neighbours to make sharing their reads worthwhile.
_SHARED_BELOW = 1 / 3


class RawSlab(Slab):
    def __init__(self, format: Format, file: File, records: list[Raw], mark: Mark) -> None:
        self._format = format
        self._file = file
        self._records = records
        self.mark = mark

    def __len__(self) -> int:
        return len(self._records)

    def record(self, index: int) -> Any:
        return self._format.parse(self._file, self._records[index])

    def where(self, index: int) -> str:
        return self._format.where(self._file, *self._records[index][:2])


class _Census(NamedTuple):
    records: int
    landmarks: list[Place]


def split(format: Format, files: list[File], count_records: bool) -> Shards:
    for file in files:
        if not file.size and re.search(f"{SUFFIX}$", file.name, re.IGNORECASE):
            raise DataError(f"{file.name} is truncated: it has no bytes, which no compressor writes")
    if count_records:
        censuses = _count(format, files, None)
    else:
        times = _COUNTED_IF_UNEVEN if _is_uneven(format, files) else 1
        censuses = _count(format, files, times * COUNTED_BYTES)
    return _Measured(format, files) if censuses is None else _Counted(format, files, censuses)


def _is_uneven(format: Format, files: list[File]) -> bool:
    """Whether the sizes of records vary too much to even out within a lane, and counting is affordable."""
    stored, most = sum(file.size for file in files), COUNTED_BYTES * _COUNTED_IF_UNEVEN
    sample = format.sample(files) if stored <= most else []
    is_plain = all(format.is_plain(file) for file in {file for file, _ in sample})
    content = stored if is_plain else stored * _USUAL_COMPRESSION
    # The records of a few large files that cannot be entered are dealt, which is even enough.
    is_dealt = not (is_plain and format.finds_records) and max(f.size for f in files) * _MANY_FILES > stored
    sizes = [len(data) for _, (_, _, data) in sample]
    if is_dealt or not sizes or content > most:
        return False
    # In whole numbers, so that every machine agrees: records < relative variance * _RECORDS_PER_VARIANCE.
    variance = len(sizes) * sum(size * size for size in sizes) - sum(sizes) ** 2
    return content * len(sizes) * sum(sizes) < variance * _RECORDS_PER_VARIANCE


def _count(format: Format, files: list[File], most_bytes: int | None) -> list[_Census] | None:
    """None if the content is too much, or is damaged. The lane that comes to the damage reports it."""

    def census(file: File) -> _Census:
        landmarks, count = [], 0
        for run in scan(format, file, START) if file.size else ():
            landmarks.append(run.place(0))
            count = run.stop
        return _Census(count, landmarks)

    try:
        return map_files(census, files) if most_bytes is None or format.fit(files, most_bytes) else None
    except DataError:
        return None


class _FileShards(Shards):
    unit: str

    def __init__(self, format: Format, files: list[File]) -> None:
        self.name = format.name
        self.format = format
        self.files = files

    def can_enter(self, shard: int) -> bool:
        return self.format.is_plain(self.files[shard])

    def fingerprint(self) -> Fingerprint:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint:
        own: Fingerprint = {"format": self.name, self.unit: sum(self.sizes), "stripes": self.stripes}
        return {**own, **identify(self.files), **self.format.options()}


class _Counted(_FileShards):
    unit = "records"

    def __init__(self, format: Format, files: list[File], censuses: list[_Census]) -> None:
        super().__init__(format, files)
        self.sizes = [census.records for census in censuses]
        self._landmarks = [census.landmarks for census in censuses]

    def read(self, piece: Piece, mark: Mark | None) -> Generator[Slab, None, None]:
        file, landmarks = self.files[piece.shard], self._landmarks[piece.shard]
        wanted = mark[0] if mark else piece.start
        if wanted >= piece.stop:
            return
        place = landmarks[bisect_right(landmarks, wanted, key=lambda place: place.ordinal) - 1]
        records = self.format.records(file, place.offset, place.line)
        for run in in_runs(itertools.islice(records, wanted - place.ordinal, piece.stop - place.ordinal)):
            yield RawSlab(self.format, file, run, (wanted,))
            wanted += len(run)
        if wanted < piece.stop:
            raise DataError(f"{file.name} has changed since the pipeline was built: it has fewer records")


class _Measured(_FileShards):
    unit = "bytes"

    def __init__(self, format: Format, files: list[File]) -> None:
        super().__init__(format, files)
        self.sizes = [file.size for file in files]
        self.stripes = self._choose_stripes()
        self._shared = SharedScans(format)

    def read(self, piece: Piece, mark: Mark | None) -> Generator[Slab, None, None]:
        file = self.files[piece.shard]
        if piece.start < piece.stop:
            yield from (self._by_range if self.can_enter(piece.shard) else self._by_dealing)(
                file, piece, mark
            )

    def can_enter(self, shard: int) -> bool:
        return self.format.finds_records and super().can_enter(shard)

    def _choose_stripes(self) -> int:
        if not self.format.finds_records:
            return 1
        sample = self.format.sample(self.files)
        spans = {file: offset for file, (offset, _, _) in sample}
        if not all(map(self.format.is_plain, spans)):
            return 1
        records = sum(self.sizes) * (len(sample) - len(spans)) // max(1, sum(spans.values()))
        return max(1, min(_MAX_STRIPES, records // _RECORDS_PER_STRIPE))

    def _by_range(self, file: File, piece: Piece, mark: Mark | None) -> Iterator[Slab]:
        def records(offset: int) -> Iterator[Raw]:
            following = file.size
            for raw in self.format.records(file, offset, line=0) if offset < file.size else ():
                if raw[0] >= piece.stop:
                    following = raw[0]
                    break
                yield raw
            if piece.stop < file.size:
                self.format.confirm_cut(file, piece.stop, following)

        first = mark[0] if mark else self.format.first_at(file, piece.start) if piece.start else 0
        for run in in_runs(records(first)):
            yield RawSlab(self.format, file, run, (run[0][0],))

    def _by_dealing(self, file: File, piece: Piece, mark: Mark | None) -> Iterator[Slab]:
        """Multiples of the golden ratio fall on the file as evenly as any sequence can, however many."""
        place = Place(*mark) if mark else START
        lowest = np.uint64((piece.start << 64) // file.size)
        highest = np.uint64((piece.stop << 64) // file.size - 1)
        is_shared = piece.stop - piece.start < _SHARED_BELOW * file.size
        for run in self._shared.follow(file, place) if is_shared else scan(self.format, file, place):
            spots = np.arange(run.start, run.stop, dtype=np.uint64) * _GOLDEN_RATIO
            ours = np.flatnonzero((lowest <= spots) & (spots <= highest)).tolist()
            if ours:
                records = [run.records[index] for index in ours]
                yield RawSlab(self.format, file, records, tuple(run.place(ours[0])))
