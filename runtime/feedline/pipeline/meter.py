"""Times a block's stages, for the cost model and for a capture."""

import os
import threading
from collections import defaultdict
from time import monotonic_ns, thread_time_ns
from typing import Any

from feedline import spans
from feedline.pipeline.costs import CostModel, Costs, StageCost
from feedline.pipeline.observer import COPY, Observer, RunInfo
from feedline.pipeline.plan import Position

STAGES_ROW = "stages"

_ITEMS_SIZED = 64
# Reading the CPU clock is a system call, which would double the time of the cheapest stages.
_TOO_SHORT_TO_HAVE_SLEPT_NS = 40_000

_thread = threading.local()


class _Lap:
    __slots__ = (
        "bytes",
        "cpu_ns",
        "device_ns",
        "results",
        "slowest_ns",
        "slowest_record",
        "together",
        "wall_ns",
    )

    def __init__(self) -> None:
        self.bytes = 0  # of the first result, which stands for all
        self.results = self.wall_ns = self.cpu_ns = self.device_ns = self.slowest_ns = 0
        self.slowest_record: int | None = None
        self.together = False  # some of its time was no one record's


class Meter(Observer):
    """Starts when it is made. It keeps CPU time and bytes only if there is a `model` to add to."""

    def __init__(
        self, run: RunInfo, model: CostModel | None, recorder: spans.Recorder | None, position: Position
    ) -> None:
        self._model = model
        self._recorder = recorder
        self._laps = defaultdict[str, _Lap](_Lap)
        self._used_gpu = False
        self._details = _step_details(run, position) if recorder else {}
        spans.set_current_step(self._details)
        if self._model:
            self._queued = _queued_ns()
            self._cpu = thread_time_ns()
        self._began = self._wall = monotonic_ns()

    def spent(self, stage: str) -> None:
        self.passed(stage, None)
        self._laps[stage].together = True

    def ran_on_gpu(self, stage: str, gpu: str, nanoseconds: int) -> None:
        self._used_gpu = True
        self._laps[stage].device_ns += nanoseconds
        if self._recorder:
            now = monotonic_ns()
            self._recorder.add(spans.Span(f"kernels on {gpu}", stage, now - nanoseconds, now, self._details))

    def passed(self, stage: str, value: Any, record: int | None = None) -> None:
        lap, now = self._laps[stage], monotonic_ns()
        elapsed, self._wall = now - self._wall, now
        lap.wall_ns += elapsed
        if elapsed > lap.slowest_ns:
            lap.slowest_ns, lap.slowest_record = elapsed, record
        if self._model:
            used = elapsed if elapsed < _TOO_SHORT_TO_HAVE_SLEPT_NS else max(0, thread_time_ns() - self._cpu)
            lap.cpu_ns += used
            self._cpu += used
            if value is not None:
                if not lap.results:
                    lap.bytes = size_of(value)
                lap.results += 1

    def finish(self, steps: int, share: float = 1) -> None:
        """A lane's block is only a `share` of its reader's step."""
        spans.set_current_step({})
        self._details = {**self._details, "steps": steps}
        if self._used_gpu:
            # The way back from the GPU, in which this thread sleeps.
            self._laps[COPY].device_ns = max(0, self._laps[COPY].wall_ns - self._laps[COPY].cpu_ns)
        if self._model:
            stages = {
                name: StageCost(
                    lap.wall_ns / 1e9, lap.cpu_ns / 1e9, lap.bytes * lap.results, lap.device_ns / 1e9
                )
                for name, lap in self._laps.items()
            }
            self._model.add(Costs(steps * share, stages, (_queued_ns() - self._queued) / 1e9))
        if self._recorder:
            self._recorder.has_a_step = True
            self._recorder.add_later(len(self._laps), self._spans)

    def _spans(self) -> list[spans.Span]:
        """Records pass through the stages one by one. Each stage's time is shown in one piece."""
        details = self._details
        made, start = [], self._began
        for name, lap in self._laps.items():
            own = details
            if lap.slowest_record is not None and not lap.together:
                own = {**details, "slowest_record": lap.slowest_record, "slowest_us": lap.slowest_ns // 1000}
            made.append(spans.Span(STAGES_ROW, name, start, start + lap.wall_ns, own))
            start += lap.wall_ns
        return made


def _step_details(run: RunInfo, position: Position) -> spans.Details:
    return {
        "step_id": run.step_id,
        "executor_step": run.count,
        "reader": run.reader,
        "epoch": position.epoch,
        "step": run.plan.step_index(position),
    }


def size_of(value: Any, depth: int = 4) -> int:
    """About how many bytes of data `value` holds."""
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if isinstance(value, int | float):
        return 8
    if type(value) is dict:
        value = list(value.values())
    if isinstance(value, list | tuple):
        sample = value[:_ITEMS_SIZED] if depth else ()
        return sum(size_of(item, depth - 1) for item in sample) * len(value) // max(1, len(sample))
    try:
        if hasattr(value, "getbands"):  # a PIL image
            return int(value.width * value.height * len(value.getbands()))
        return int(value.nbytes)
    except Exception:
        return 0


def _queued_ns() -> int:
    """How long this thread has been ready to run with no core to run on, where Linux says."""
    try:
        if not hasattr(_thread, "schedstat"):
            _thread.schedstat = open("/proc/thread-self/schedstat", "rb", 0)  # noqa: SIM115 - it goes with the thread
        return int(os.pread(_thread.schedstat.fileno(), 128, 0).split()[1])
    except OSError:
        return 0
