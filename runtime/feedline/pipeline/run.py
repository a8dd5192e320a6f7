"""One request for consecutive steps, being computed and watched."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from feedline import spans
from feedline.pipeline.block import Block, News, Skips
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.costs import CostModel
from feedline.pipeline.meter import Meter
from feedline.pipeline.observer import DEBUG, Observer, RunInfo
from feedline.pipeline.plan import Position

T = TypeVar("T")

Debugger = Callable[[Pipeline, RunInfo], AbstractContextManager[Observer]]
"""Watches one step."""


class Run(ABC):
    """Unless the pipeline is pure, drive it only while the global generators are borrowed."""

    opens = False
    """Whether it must open a lane first, for which the start of a shard may have to be read again."""

    due = 0.0
    """Until this time, user code may run for further steps of a block. Only workers set it."""

    def __init__(
        self, pipeline: Pipeline, info: RunInfo, steps: int, model: CostModel, debugger: Debugger | None
    ) -> None:
        self.info = info
        # A dump describes one step, so the reader has to ask again for the rest.
        self.steps = min(steps, 1) if debugger else steps
        self.done = 0
        self._pipeline = pipeline
        self._model = model if model.sampling.measures(info.count) else None
        self._debugger = debugger
        self._news = News()
        self._reported = 0

    def catch_up(self, deadline: float) -> bool:
        """Get to where the run begins. Returns False if that needs more time than `time.monotonic` allows."""
        return True

    @abstractmethod
    def advance(self, copy: Callable[[Block], T]) -> T:
        """Compute the next block, and return what `copy` makes of it. Call it until `done` is `steps`."""

    def take_news(self) -> News:
        """Within `copy`, it does not cover that block yet."""
        news, self._news, self._reported = self._news, News(), self.done
        return news

    def _count(self, block: Block, skips: Skips) -> None:
        self._news.skips += [(self.done - self._reported + step, skip) for step, skip in skips]
        self.done += block.steps

    def _meter(self, position: Position) -> Meter | None:
        # Asked for each block, since a capture may begin in the middle of a run.
        recorder = spans.recorder
        return Meter(self.info, self._model, recorder, position) if self._model or recorder else None

    def _watch(self, compute: Callable[[Observer | None], T], meter: Meter | None) -> T:
        if self._debugger is None:
            return compute(meter)
        with self._debugging(self._debugger, meter) as observer:
            return compute(observer)

    @contextmanager
    def _debugging(self, debugger: Debugger, meter: Meter | None) -> Iterator[Observer]:
        # It ends before the step is handed on, so that a failure to publish fails the step.
        with debugger(self._pipeline, self.info) as watcher:
            if meter:
                meter.spent(DEBUG)
            yield _Watched(meter, watcher) if meter else watcher
        if meter:
            meter.spent(DEBUG)


class _Watched(Observer):
    """Keeps the debugger's time out of the stages' costs."""

    def __init__(self, meter: Meter, watcher: Observer) -> None:
        self._meter = meter
        self._watcher = watcher

    def chose(self, records: Sequence[int]) -> None:
        self._watcher.chose(records)

    def met(self, record: int, where: Callable[[], str | None]) -> None:
        self._watcher.met(record, where)

    def spent(self, stage: str) -> None:
        self._meter.spent(stage)

    def ran_on_gpu(self, stage: str, gpu: str, nanoseconds: int) -> None:
        self._meter.ran_on_gpu(stage, gpu, nanoseconds)

    def passed(self, stage: str, value: Any, record: int | None = None) -> None:
        self._meter.passed(stage, value, record)
        self._watcher.passed(stage, value, record)
        self._meter.spent(DEBUG)
