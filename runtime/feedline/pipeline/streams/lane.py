"""One lane of one epoch, as the blocks that it gives to each step."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.devices.device import Array
from feedline.errors import PipelineError
from feedline.pipeline.batches import BatchFunction
from feedline.pipeline.block import BLOCK_BYTES, Block
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.collate import collate
from feedline.pipeline.failures import USER_FAILURES, stage_failure
from feedline.pipeline.nest import detach, to_plain
from feedline.pipeline.observer import Observer
from feedline.pipeline.plan import Plan
from feedline.pipeline.streams.compose import Composer
from feedline.pipeline.streams.cursors import LaneCursor
from feedline.pipeline.streams.files import FileFlow
from feedline.pipeline.streams.flow import Course, Flow, Log, Row
from feedline.pipeline.streams.laps import Laps
from feedline.pipeline.streams.passes import Passes

_MOST_STACKED_BYTES_OF_ALL_LANES = 16 * BLOCK_BYTES
_TEXT = {str, bytes, type(None)}


class Lane:
    """After each move, call `look_ahead`. It is of no more use once it has raised."""

    def __init__(
        self, pipeline: Pipeline, plan: Plan, epoch: int, index: int, start: LaneCursor, passes: Passes
    ) -> None:
        self._pipeline, self._plan = pipeline, plan
        self._batch = BatchFunction(pipeline) if pipeline.batching else None
        self._open = Composer(plan.lanes, plan.lane_rows).compose(pipeline, plan.reading.repeat)
        self.log = Log(replaying=True)
        self._course = Course(plan.reading.seed, epoch, index, plan.lanes, self.log, passes)
        self._flow: Flow | None = self._open(self._course, start.saved)  # None once it has ended
        self.log.replaying = False
        self._ahead: Row | PipelineError | None = None
        self.cursor = start
        self.length: int | None = None
        batching = pipeline.batching
        self._stacks = bool(
            batching and not batching.collate and not (pipeline.record_stages or pipeline.batch_stages)
        )

    @property
    def row(self) -> int:
        return self.cursor.row

    def skip(self, rows: int) -> None:
        assert self._flow is not None
        self.log.replaying = True
        skipped = bool(self._ahead and self._next_row())
        count = skipped + self._flow.skip(rows - skipped)
        self.log.replaying = False
        self.log.take_skips()
        self._moved(count, ended=count < rows)

    def look_ahead(self) -> None:
        """Find out whether there is another row, so that an epoch's last step is known as it comes."""
        if self._flow is None or self._ahead or self._flow.surely_has_more():
            return
        try:
            self._ahead = self._flow.next()
        except PipelineError as error:
            self._ahead = error
        if self._ahead is None:
            self.cursor = self.cursor._replace(mixed=self._flow.mixed())
            self._flow, self.length = None, self.row

    def next_block(self, most_stacked: int, observer: Observer | None) -> Block:
        """After the lane's end, this is what it gives to every further step."""
        if most_stacked and (stacked := self._stack(most_stacked, observer)):
            return stacked
        size, step = self._plan.lane_rows, -(-self.row // self._plan.lane_rows)
        rows = list(itertools.islice(iter(self._next_row, None), size))
        if self._flow:
            self._moved(len(rows), ended=len(rows) < size)
        real = len(rows)
        if real < size and self._plan.outline.tail == "pad":
            rows += self._padding(size - real)
        return self._collate(rows, real, step, observer) if rows else Block(None, dead=True)

    def _next_row(self) -> Row | None:
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, PipelineError):
            raise ahead
        return ahead or (self._flow.next() if self._flow else None)

    def _moved(self, rows: int, ended: bool) -> None:
        assert self._flow is not None
        self.cursor = LaneCursor(self.row + rows, self._flow.mixed(), self._flow.save())
        if ended:
            self._flow, self.length = None, self.row

    def _padding(self, count: int) -> list[Row]:
        """The lane's own first rows again, or those of the next lane that has any."""
        rows: list[Row] = []
        lane, lanes = self._course.lane, self._plan.lanes
        for other in range(lane, lane + lanes):
            course = replace(self._course.aside(), lane=other % lanes)
            while more := list(
                itertools.islice(iter(self._open(course, None).next, None), count - len(rows))
            ):
                rows += more
                if len(rows) == count:
                    return rows
        return rows

    def _collate(self, rows: list[Row], real: int, step: int, observer: Observer | None) -> Block:
        if observer:
            for row in rows:
                observer.met(row.number, row.where)
            observer.chose([row.number for row in rows])
        valid = np.arange(len(rows)) < real
        if self._batch:
            plan, course = self._plan, self._course
            key = (course.seed, course.epoch, step * plan.batch + course.lane * plan.lane_rows)
            values = [row.value for row in rows]
            data = self._batch.compute(
                values, valid, key, observer, lambda: f"in the block from {rows[0].where()}"
            )
        else:
            try:
                data = to_plain(rows[0].value)
            except USER_FAILURES as error:
                name = self._pipeline.stage_names[-1]
                raise stage_failure(error, name, where=f"at {rows[0].where()}") from error
        return Block(data, None if real == len(rows) else valid)

    def _stack(self, most_steps: int, observer: Observer | None) -> Block | None:
        """Many blocks from a reader's columns, with no Python for each row."""
        files = self._flow.upstream if isinstance(self._flow, Laps) else self._flow
        if not (self._stacks and isinstance(files, FileFlow) and self._flow and self._ahead is None):
            return None
        size, mask = self._plan.lane_rows, self._plan.outline.mask
        most_bytes = min(BLOCK_BYTES, _MOST_STACKED_BYTES_OF_ALL_LANES // len(self._plan.own_lanes))
        columns = files.peek_columns(size, most_steps, most_bytes)
        if not columns or mask in columns:
            return None
        try:
            data = {name: _in_blocks(column, size) for name, column in columns.items()}
        except ValueError:
            return None  # row by row, the error will come at its own step
        steps = len(next(iter(data.values())))
        if mask:
            data[mask] = np.ones((steps, size), np.bool_)
        self._moved(self._flow.skip(steps * size), ended=False)
        if observer:
            observer.passed(self._pipeline.source.name, data)
        return Block(data, stacked=steps)


def _in_blocks(column: Array, size: int) -> Any:
    blocks = column.reshape(len(column) // size, size, *column.shape[1:])
    if not column.dtype.hasobject:
        return blocks
    if set(map(type, column)) <= _TEXT:
        return blocks.tolist()
    return [detach(collate(values)) for values in blocks.tolist()]
