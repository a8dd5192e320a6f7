"""A lane's records from one of our readers, with the shuffle that needs no parsing."""

import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.devices.device import Array
from feedline.errors import BadRecordError, PipelineError
from feedline.pipeline.failures import USER_FAILURES, stage_failure
from feedline.pipeline.keys import first_window, window_order
from feedline.pipeline.meter import size_of
from feedline.pipeline.shards import Mark, Piece, Shards, Slab
from feedline.pipeline.skipping import Origin
from feedline.pipeline.streams.dealing import deal_by_size
from feedline.pipeline.streams.flow import Course, Flow, Row, Saved

Columns = dict[str, Array]

_START: Saved = (0, None, 0, 0, 0)


class _Span(NamedTuple):
    """Some of a slab's records."""

    piece: int
    slab: Slab
    start: int
    stop: int


@dataclass(eq=False)
class _Group:
    """A shuffle window, or one slab if there is no shuffle."""

    spans: list[_Span]
    first: int  # how many of the lane's records lie before it
    size: int
    order: NDArray[np.intp] | None

    @functools.cached_property
    def records(self) -> list[tuple[Slab, int]]:
        return [(span.slab, index) for span in self.spans for index in range(span.start, span.stop)]

    @functools.cached_property
    def columns(self) -> Columns | None:
        parts: list[Columns] = []
        for span in self.spans:
            whole = span.slab.columns()
            if not whole or (parts and _signature(whole) != _signature(parts[0])):
                return None
            parts.append({name: column[span.start : span.stop] for name, column in whole.items()})
        joined = _concatenate(parts)
        return joined if self.order is None else {name: each[self.order] for name, each in joined.items()}


class FileFlow(Flow):
    """Its cursor is the start of the group at hand, and how many of the group's records are used."""

    def __init__(
        self, shards: Shards, shuffled: bool, window: int, limit: int | None, course: Course, saved: Saved
    ) -> None:
        self._shards, self._window, self._skip_limit, self._course = shards, window, limit, course
        pieces = deal_by_size(shards, shuffled, course)
        self._saved, self._origin = saved, Origin("", course.epoch)
        piece, mark, passed, self._loaded, self._used = saved or _START
        self._spans = _read_spans(
            shards, pieces, course, piece, None if mark is None else tuple(mark), passed
        )
        self._leftover: _Span | None = None
        self._groups: deque[_Group] = deque()
        self._failure: PipelineError | None = None  # met while reading ahead, and due after the groups
        self._find_group()

    def next(self) -> Row | None:
        course, name = self._course, self._shards.name
        while group := self._find_group():
            index = self._used if group.order is None else int(group.order[self._used])
            self._used += 1
            slab, place = group.records[index]
            try:
                value = slab.record(place)
            except USER_FAILURES as error:
                limit = self._skip_limit if isinstance(error, BadRecordError) else None
                course.skip_or_raise(error, name, slab.where(place), self._origin, limit)
                continue
            number = (group.first + index) * course.lanes + course.lane
            key = (course.seed, course.epoch, number)
            return course.passed(
                name, Row(value, key, number, functools.partial(slab.where, place), self._origin)
            )
        return None

    def save(self) -> Saved:
        if not self._groups:
            return self._saved
        group = self._groups[0]
        piece, slab, start, _ = group.spans[0]
        if group.order is None:
            return [piece, slab.mark, start + self._used, group.first + self._used, 0]
        return [piece, slab.mark, start, group.first, self._used]

    def skip(self, rows: int) -> int:
        left = rows
        while left and (group := self._find_group()):
            if self._skip_limit is None or group.columns:
                step = min(left, group.size - self._used)
                self._used += step
                left -= step
            elif self.next():
                left -= 1
        return rows - left

    def surely_has_more(self) -> bool:
        try:
            group = self._find_group()
        except PipelineError:
            return True  # it is the next row's to raise
        return group is not None and (self._skip_limit is None or group.columns is not None)

    def peek_columns(self, block: int, most_blocks: int, most_bytes: int) -> Columns | None:
        """The next rows in whole blocks, if at least one block can be had without parsing any."""
        parts: list[Columns] = []
        rows, wanted, used = 0, block * most_blocks, self._used
        while rows < wanted and (len(parts) < len(self._groups) or self._load()):
            columns = self._groups[len(parts)].columns
            if not columns or (parts and _signature(columns) != _signature(parts[0])):
                break
            if not parts:
                wanted = min(wanted, block * max(1, most_bytes // (block * _row_bytes(columns))))
            parts.append({name: column[used : used + wanted - rows] for name, column in columns.items()})
            rows, used = rows + len(next(iter(parts[-1].values()))), 0
        if rows < block:
            return None
        return {name: column[: rows - rows % block] for name, column in _concatenate(parts).items()}

    def _find_group(self) -> _Group | None:
        """The one that holds the next record."""
        while self._groups or self._load():
            if self._used < self._groups[0].size:
                return self._groups[0]
            self._saved = self.save()
            self._used -= self._groups.popleft().size
        if self._failure:
            raise self._failure
        return None

    def _load(self) -> bool:
        course, spans, size = self._course, [], 0
        key = (course.seed, course.epoch, course.lane, self._loaded)
        window = first_window(self._window, key) if self._window and not self._loaded else self._window
        try:
            while size < (window or 1) and (span := self._leftover or next(self._spans, None)):
                stop = min(span.stop, span.start + window - size) if window else span.stop
                self._leftover = span._replace(start=stop) if stop < span.stop else None
                spans.append(span._replace(stop=stop))
                size += stop - span.start
        except PipelineError as error:
            self._failure = error
            return False
        if spans:
            self._groups.append(
                _Group(spans, self._loaded, size, window_order(size, key) if self._window else None)
            )
            self._loaded += size
        return bool(spans)


def _read_spans(
    shards: Shards, pieces: list[Piece], course: Course, first: int, mark: Mark | None, passed: int
) -> Iterator[_Span]:
    """From `passed` records after `mark`, in piece number `first`."""
    for piece in range(first, len(pieces)):
        try:
            for slab in shards.read(pieces[piece], mark):
                start = min(passed, len(slab))
                passed -= start
                if start < len(slab):
                    yield _Span(piece, slab, start, len(slab))
        except USER_FAILURES as error:
            raise stage_failure(error, shards.name) from error
        if passed:
            raise course.diverged(shards.name, f"shard {pieces[piece].shard} has fewer records")
        mark = None


def _signature(columns: Columns) -> list[object]:
    return [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]


def _concatenate(parts: list[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _row_bytes(columns: Columns) -> int:
    sizes = (size_of(each[0]) if each.dtype.hasobject else each[:1].nbytes for each in columns.values())
    return max(1, sum(sizes))
