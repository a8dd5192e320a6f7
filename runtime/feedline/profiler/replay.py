"""Computes one step of a past run again, recording what each stage makes of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.devices.names import host_device
from feedline.errors import PipelineError
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.executor import Executor
from feedline.pipeline.nest import detach
from feedline.pipeline.observer import RunInfo
from feedline.pipeline.plan import Plan, Position
from feedline.profiler.debugger import publishing
from feedline.profiler.targets import FolderDump
from feedline.profiler.tensors import Field, StepRecording, batch_fields


@dataclass
class Replay:
    """One rank's step. If a stage failed, `error` is set, and the recording ends there."""

    rank: int
    recording: StepRecording
    data: Any = None
    valid: NDArray[np.bool_] | None = None
    error: PipelineError | None = None

    def fields(self) -> dict[str, Field]:
        """Those of the batch that the trainer got."""
        return batch_fields(self.data, len(self.recording.records))


def replay(name: str, pipeline: Pipeline, plan: Plan, position: Position, dump: Path | None) -> Replay:
    rank = plan.reading.rank
    result = Replay(rank, StepRecording(()))

    @contextmanager
    def debugger(pipeline: Pipeline, run: RunInfo) -> Iterator[StepRecording]:
        dumps = [FolderDump(dump, host_device("feedline", rank))] if dump else []
        with publishing(dumps, name, pipeline, run) as result.recording:
            yield result.recording

    try:
        run = Executor(pipeline, debugger=debugger).run(plan, position, 1, step_id=rank)
        result.data, result.valid = run.advance(lambda block: (detach(block.data), block.valid))
    except PipelineError as error:
        result.error = error
    return result
