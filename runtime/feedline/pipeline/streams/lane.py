"""One lane of one epoch, as the blocks that it gives to each step."""

import itertools
import time
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.devices.device import Array
from feedline.errors import PipelineError
from feedline.pipeline.batches import BatchFunction
from feedline.pipeline.block import BLOCK_BYTES, Block, Skips
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.collate import collate
from feedline.pipeline.failures import USER_FAILURES, stage_failure
from feedline.pipeline.nest import detach, to_plain
from feedline.pipeline.observer import COLLATE, Observer
from feedline.pipeline.plan import Plan
from feedline.pipeline.streams.compose import Composer
from feedline.pipeline.streams.cursors import LaneCursor
from feedline.pipeline.streams.files import FileFlow
from feedline.pipeline.streams.flow import Course, Flow, Log, Row
from feedline.pipeline.streams.laps import Laps
from feedline.pipeline.streams.passes import Passes
from feedline.pipeline.streams.stacker import Stacker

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
        # Taken from the flow already, and so beyond the cursor. At most one step's worth.
        self._ahead: deque[Row | PipelineError] = deque()
        self.cursor = start
        self.length: int | None = None
        batching = pipeline.batching
        self._stacks = bool(batching and not (batching.collate or pipeline.batch_stages))
        self._most_stacked_bytes = min(BLOCK_BYTES, _MOST_STACKED_BYTES_OF_ALL_LANES // len(plan.own_lanes))

    @property
    def row(self) -> int:
        return self.cursor.row

    def skip(self, rows: int) -> None:
        assert self._flow is not None
        self.log.replaying = True
        ahead = len(self._take_rows(len(self._ahead)))
        count = ahead + self._flow.skip(max(0, rows - ahead))
        self.log.replaying = False
        self.log.take_skips()
        self._moved(count, ended=count < rows)

    def look_ahead(self) -> None:
        """Find out whether there is another row, so that an epoch's last step is known as it comes."""
        if self._flow is None or self._ahead or self._flow.surely_has_more():
            return
        self._read_ahead(1)
        if not self._ahead:
            self.cursor = self.cursor._replace(mixed=self._flow.mixed())
            self._flow, self.length = None, self.row

    def next_block(self, most_steps: int, due: float, observer: Observer | None) -> tuple[Block, Skips]:
        """User code runs for steps after the first only until `due`.

        After the lane's end, this is what it gives to every further step.
        """
        if most_steps and self._stacks and self._flow:
            if block := self._stack_columns(most_steps, observer):
                return block, [(0, skip) for skip in self.log.take_skips()]
            if time.monotonic() < due and (stacked := self._stack_rows(most_steps, due, observer)):
                return stacked
        return self._one_step(observer), [(0, skip) for skip in self.log.take_skips()]

    def _one_step(self, observer: Observer | None) -> Block:
        size, step = self._plan.lane_rows, -(-self.row // self._plan.lane_rows)
        rows = self._take_rows(size)
        if self._flow:
            self._moved(len(rows), ended=len(rows) < size)
        real = len(rows)
        if real < size and self._plan.outline.tail == "pad":
            rows += self._padding(size - real)
        return self._collate(rows, real, step, observer) if rows else Block(None, dead=True)

    def _read_ahead(self, count: int) -> list[Any]:
        """The values of up to `count` rows. An error waits for its row's turn."""
        ahead = self._ahead
        if self._flow and not (ahead and isinstance(ahead[-1], PipelineError)):
            try:
                while len(ahead) < count and (row := self._flow.next()):
                    ahead.append(row)
            except PipelineError as error:
                ahead.append(error)
        return [row.value for row in ahead if type(row) is Row]

    def _take_rows(self, count: int) -> list[Row]:
        self._read_ahead(count)
        rows = []
        while self._ahead:
            if isinstance(row := self._ahead.popleft(), PipelineError):
                raise row
            rows.append(row)
        return rows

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

    def _stack_rows(
        self, most_steps: int, due: float, observer: Observer | None
    ) -> tuple[Block, Skips] | None:
        """Steps for as long as their rows are alike. The first that differs stays ahead, with its skips."""
        size, mask = self._plan.lane_rows, self._plan.outline.mask
        values = self._read_ahead(size)
        stacker = Stacker.like(values[0], size, most_steps, self._most_stacked_bytes) if values else None
        if stacker is None or mask in values[0]:
            return None
        skips: Skips = []
        while stacker.add(values):
            self._ahead.clear()
            self._moved(size, ended=False)
            if self.log.skips:
                skips += [(stacker.steps - 1, skip) for skip in self.log.take_skips()]
            if observer:
                observer.spent(COLLATE)
            if stacker.full or time.monotonic() > due:
                break
            values = self._read_ahead(size)
        return (
            (self._stacked(stacker.data(), stacker.steps, COLLATE, observer), skips)
            if stacker.steps
            else None
        )

    def _stack_columns(self, most_steps: int, observer: Observer | None) -> Block | None:
        """Many blocks from a reader's columns, with no Python for each row."""
        files = self._flow.upstream if isinstance(self._flow, Laps) else self._flow
        if self._pipeline.record_stages or self._ahead or not (self._flow and isinstance(files, FileFlow)):
            return None
        size, mask = self._plan.lane_rows, self._plan.outline.mask
        columns = files.peek_columns(size, most_steps, self._most_stacked_bytes)
        if not columns or mask in columns:
            return None
        try:
            data = {name: _in_blocks(column, size) for name, column in columns.items()}
        except ValueError:
            return None  # row by row, the error will come at its own step
        steps = len(next(iter(data.values())))
        self._moved(self._flow.skip(steps * size), ended=False)
        return self._stacked(data, steps, self._pipeline.source.name, observer)

    def _stacked(self, data: dict[str, Any], steps: int, stage: str, observer: Observer | None) -> Block:
        if mask := self._plan.outline.mask:
            data[mask] = np.ones((steps, self._plan.lane_rows), np.bool_)
        if observer:
            observer.passed(stage, data)
        return Block(data, stacked=steps)


def _in_blocks(column: Array, size: int) -> Any:
    blocks = column.reshape(len(column) // size, size, *column.shape[1:])
    if not column.dtype.hasobject:
        return blocks
    if set(map(type, column)) <= _TEXT:
        return blocks.tolist()
    return [detach(collate(values)) for values in blocks.tolist()]
