"""Runs a pipeline. A trainer's process and a worker's both use this, so their bytes are the same."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline import spans
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.costs import CostModel
from feedline.pipeline.meter import Meter
from feedline.pipeline.observer import COPY, DEBUG, ORDER, Observer, RunInfo
from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.rows import Rows, locate_rows
from feedline.pipeline.step import StepFunction

BLOCK_BYTES = 4 << 20
"""The most that a block of several stacked steps holds."""

_ROWS_LOCATED_AT_ONCE = 1 << 15
_EPOCHS_LOCATED_AT_ONCE = 8

T = TypeVar("T")

Debugger = Callable[[Pipeline, RunInfo], AbstractContextManager[Observer]]
"""Watches one step."""


@dataclass(frozen=True, slots=True)
class Block:
    """One step, or several that are stacked along a new first axis.

    `data` is a plain nest that may hold deferred arrays. Unless the pipeline is pure, it may also point
    into buffers that user code writes again, so it is good only until the run goes on.
    """

    data: Any
    valid: NDArray[np.bool_] | None = None  # None when every row is valid
    stacked: int = 0

    @property
    def steps(self) -> int:
        return self.stacked or 1


class Counter:
    """Never gives the same number twice, whichever threads ask."""

    def __init__(self, first: int = 0) -> None:
        self._lock = threading.Lock()
        self._next = first

    def take(self) -> int:
        with self._lock:
            self._next += 1
            return self._next - 1


class Executor:
    """Lives as long as its pipeline is in use, and numbers the runs."""

    def __init__(
        self, pipeline: Pipeline, model: CostModel | None = None, debugger: Debugger | None = None
    ) -> None:
        pipeline.require_devices()
        self.pipeline = pipeline
        self.model = model or CostModel()
        self.debugger = debugger
        self._counter = Counter()

    def run(self, plan: Plan, start: Position, steps: int, step_id: int, reader: str = "") -> "Run":
        """Takes the run's count now, and computes nothing yet."""
        return Run(self, RunInfo(plan, start, step_id, self._counter.take(), reader), steps)


class Run:
    def __init__(self, executor: Executor, info: RunInfo, steps: int) -> None:
        self.info = info
        # A dump describes one step, so the reader has to ask again for the rest.
        self.steps = 1 if executor.debugger else steps
        self.done = 0
        self._executor = executor
        self._model = executor.model if executor.model.sampling.measures(info.count) else None
        self._function = StepFunction(executor.pipeline, info.plan, shortcuts=not executor.debugger)
        self._located: Rows | None = None
        self._located_range = range(0)

    def advance(self, copy: Callable[[Block], T]) -> T:
        """Compute the next block, and return what `copy` makes of it. Call it until `done` is `steps`."""
        position = self.info.plan.after(self.info.start, self.done)
        stacked = self._stackable(position)
        # Asked for each block, since a capture may begin in the middle of a run.
        recorder = spans.recorder
        meter = (
            Meter(self.info, self._model, recorder, position, stacked or 1)
            if self._model or recorder
            else None
        )

        rows, first = self._locate(position, stacked or 1)
        if meter:
            meter.spent(ORDER)
        if stacked:
            block = Block(self._function.stack(rows.records[first : first + stacked]), stacked=stacked)
        else:
            block = self._step(rows.step(first, self.info.plan.rows_in_step(position.row)), meter)
        copied = copy(block)
        self.done += block.steps
        if meter:
            meter.passed(COPY, block.data)
            meter.finish()
        return copied

    def _step(self, rows: Rows, meter: Meter | None) -> Block:
        real_rows, debugger = self.info.plan.rows, self._executor.debugger
        valid = None if rows.positions[-1] < real_rows else rows.positions < real_rows
        if debugger is None:
            return Block(self._function.compute(rows, meter), valid)
        # It ends before the step is handed on, so that a failure to publish fails the step.
        with debugger(self._executor.pipeline, self.info) as watcher:
            if meter:
                meter.spent(DEBUG)
            data = self._function.compute(rows, _Watched(meter, watcher) if meter else watcher)
        if meter:
            meter.spent(DEBUG)
        return Block(data, valid)

    def _stackable(self, position: Position) -> int:
        """How many of the next steps can be gathered at once, with no code to run for each."""
        step_bytes, plan = self._function.stacked_step_bytes, self.info.plan
        if step_bytes is None:
            return 0
        whole = self.steps if plan.reading.repeat else (plan.rows - position.row) // plan.batch
        return min(
            whole, self.steps - self.done, max(1, BLOCK_BYTES // max(1, step_bytes)), self._lookahead()
        )

    def _locate(self, position: Position, steps: int) -> tuple[Rows, int]:
        """Rows that cover the next `steps` steps, and the index of the first of those."""
        done = self.done
        if self._located is None or done + steps > self._located_range.stop:
            count = min(self._lookahead(), self.steps - done)
            self._located = locate_rows(self._executor.pipeline.order, self.info.plan, position, count)
            self._located_range = range(done, done + count)
        return self._located, done - self._located_range.start

    def _lookahead(self) -> int:
        # Each epoch has keys of its own, so looking far ahead in a tiny dataset would delay the first step.
        plan = self.info.plan
        epochs_worth = _EPOCHS_LOCATED_AT_ONCE * plan.rows // plan.batch
        return max(1, min(_ROWS_LOCATED_AT_ONCE // plan.rank_rows, epochs_worth))


class _Watched(Observer):
    """Keeps the debugger's time out of the stages' costs."""

    def __init__(self, meter: Meter, watcher: Observer) -> None:
        self._meter = meter
        self._watcher = watcher

    def chose(self, records: Sequence[int]) -> None:
        self._watcher.chose(records)

    def spent(self, stage: str) -> None:
        self._meter.spent(stage)

    def ran_on_gpu(self, stage: str, gpu: str, nanoseconds: int) -> None:
        self._meter.ran_on_gpu(stage, gpu, nanoseconds)

    def passed(self, stage: str, value: Any, record: int | None = None) -> None:
        self._meter.passed(stage, value, record)
        self._watcher.passed(stage, value, record)
        self._meter.spent(DEBUG)
