"""Runs a pipeline. A trainer's process and a worker's both use this, so their bytes are the same."""

import threading
from contextlib import AbstractContextManager, nullcontext

from feedline.pipeline.builder import Pipeline
from feedline.pipeline.costs import CostModel
from feedline.pipeline.indexed_run import IndexedRun
from feedline.pipeline.observer import RunInfo
from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.run import Debugger, Run
from feedline.pipeline.seeding import borrowed_generators
from feedline.pipeline.streams.lane_run import LaneRun, LaneStart, OpenLanes


class Tickets:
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
        self.outline = pipeline.outline()
        self.pure = pipeline.pure
        self.model = model or CostModel()
        self.debugger = debugger
        self._counter = Tickets()

    def run(
        self,
        plan: Plan,
        start: Position,
        steps: int,
        step_id: int,
        reader: str = "",
        lane: tuple[OpenLanes, LaneStart] | None = None,
    ) -> Run:
        """Takes the run's count now, and computes nothing yet. A stream's run is over one `lane`."""
        info = RunInfo(plan, start, step_id, self._counter.take(), reader)
        if lane:
            return LaneRun(self.pipeline, info, steps, self.model, self.debugger, *lane)
        return IndexedRun(self.pipeline, info, steps, self.model, self.debugger)

    def computing(self) -> AbstractContextManager[None]:
        """Drive runs within this. It costs as much as a small step, so take many blocks at a time."""
        return nullcontext() if self.pure else borrowed_generators()
