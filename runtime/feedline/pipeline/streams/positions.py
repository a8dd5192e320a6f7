"""A lane's records from an indexed source, which a later stage makes a stream."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.pipeline.arguments import MAX_COUNT
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.keys import lane_rotation
from feedline.pipeline.mixture import Mixture
from feedline.pipeline.observer import Observer
from feedline.pipeline.records import Bad, RecordFunction
from feedline.pipeline.streams.flow import Course, Flow, Log, Row, Saved

_TURNS_LOCATED_AT_ONCE = 1024
_RECORDS_READ_AT_ONCE = 32


class PositionFlow(Flow):
    """The epoch's positions are dealt round by round. Its cursor is the number of rounds so far.

    Each round begins at another lane, or data with a period, such as a mix, would be sorted into lanes.
    """

    def __init__(self, pipeline: Pipeline, rows: int, course: Course, saved: Saved) -> None:
        self._pipeline, self._course = pipeline, course
        self._function = RecordFunction(pipeline)
        self.endless = rows == MAX_COUNT
        self._skips = pipeline.skips
        self._turn: int = saved or 0
        whole, extra = divmod(rows, course.lanes)
        self._turns = whole + (int(self._positions(whole, 1)[0]) < whole * course.lanes + extra)
        self._located, self._records, self._draws = range(0), list[int](), list[int]()
        self._values: Iterator[tuple[int, int, Any]] = iter(())

    def next(self) -> Row | None:
        course = self._course
        while self._turn < self._turns:
            record, draw, value = next(self._values, None) or self._read_on()
            self._turn += 1
            if type(value) is not Bad:
                where = functools.partial(_where, self._function, record)
                return Row(
                    value,
                    (course.seed, course.epoch, record, draw),
                    record,
                    where,
                    self._function.origin(record, course.epoch),
                )
            course.skipped(value.skip)
        return None

    def save(self) -> Saved:
        return self._turn

    def skip(self, rows: int) -> int:
        if self._skips:
            return super().skip(rows)
        rows = max(0, min(rows, self._turns - self._turn))
        self._turn, self._values = self._turn + rows, iter(())
        return rows

    def surely_has_more(self) -> bool:
        return not self._skips and self._turn < self._turns

    def mixed(self) -> int:
        return self._turn * self._course.lanes if isinstance(self._pipeline.source, Mixture) else 0

    def _positions(self, turn: int, count: int) -> Any:
        turns, lanes = np.arange(turn, turn + count, dtype=np.uint64), np.uint64(self._course.lanes)
        return turns * lanes + (lane_rotation(turns) % lanes + np.uint64(self._course.lane)) % lanes

    def _read_on(self) -> tuple[int, int, Any]:
        course = self._course
        if self._turn not in self._located:
            self._located = range(self._turn, min(self._turn + _TURNS_LOCATED_AT_ONCE, self._turns))
            positions = self._positions(self._turn, len(self._located))
            located = self._pipeline.order.locate(positions, course.seed, course.epoch)
            self._records, self._draws = located[0].tolist(), located[1].tolist()
        first = self._turn - self._located.start
        part = slice(first, first + _RECORDS_READ_AT_ONCE)
        records, draws = self._records[part], self._draws[part]
        epochs = [course.epoch] * len(records)
        values = self._function.compute(course.seed, epochs, records, draws, _Current(course.log))
        self._values = zip(records, draws, values, strict=True)
        return next(self._values)


class _Current(Observer):
    """Whoever watches the lane now. Records that are read together may reach several blocks."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def __bool__(self) -> bool:
        return self._log.observer is not None

    def spent(self, stage: str) -> None:
        if self._log.observer:
            self._log.observer.spent(stage)

    def passed(self, stage: str, value: Any, record: int | None = None) -> None:
        if self._log.observer:
            self._log.observer.passed(stage, value, record)


def _where(function: RecordFunction, record: int) -> str:
    return ", ".join(filter(None, [f"record {record}", function.where(record)]))
