"""Computes one step of a past run again, and says what each stage made of it."""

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
from feedline.pipeline.deferred import Array
from feedline.pipeline.executor import Executor
from feedline.pipeline.nest import detach
from feedline.pipeline.observer import RunInfo
from feedline.pipeline.plan import Plan, Position
from feedline.profiler.debugger import publishing
from feedline.profiler.targets import FolderDump
from feedline.profiler.tensors import Field, StepRecording


@dataclass
class Replay:
    """One rank's step. If a stage failed, `error` is set, and the recording ends there."""

    rank: int
    recording: StepRecording
    data: Any = None
    valid: NDArray[np.bool_] | None = None
    error: PipelineError | None = None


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


@dataclass(frozen=True)
class FieldSummary:
    stage: str
    field: str
    dtype: str
    shape: str
    # Of the finite values, if there are any.
    low: float | None
    high: float | None
    nans: int
    infinities: int
    # In the order of the rows. Empty if none is spoilt, or the field's first axis is not the rows.
    spoilt_records: list[int]


def summarise(recording: StepRecording) -> list[FieldSummary]:
    return [
        _summary(stage, name, field, recording.records)
        for stage, fields in recording.stages.items()
        for name, field in fields.items()
    ]


def _summary(stage: str, name: str, field: Field, step_records: list[int]) -> FieldSummary:
    arrays, records = field.arrays, field.records
    if not records and arrays[0].ndim and len(arrays[0]) == len(step_records):
        arrays, records = [arrays[0][row, ...] for row in range(len(step_records))], step_records
    numbers = [_as_numbers(array) for array in arrays]
    finite = np.concatenate([values[np.isfinite(values)] for values in numbers])
    shapes = sorted({array.shape for array in field.arrays})
    shape = str(shapes[0]) if len(shapes) == 1 else f"{shapes[0]} to {shapes[-1]}"
    dtypes = sorted({"text" if array.dtype.hasobject else array.dtype.name for array in field.arrays})
    return FieldSummary(
        stage=stage,
        field=name,
        dtype=", ".join(dtypes),
        shape=f"{len(field.arrays)} x {shape}" if field.records else shape,
        low=finite.min().item() if finite.size else None,
        high=finite.max().item() if finite.size else None,
        nans=sum(int(np.isnan(values).sum()) for values in numbers),
        infinities=sum(int(np.isinf(values).sum()) for values in numbers),
        spoilt_records=[
            r for r, values in zip(records, numbers, strict=False) if not np.isfinite(values).all()
        ],
    )


def _as_numbers(array: Array) -> Array:
    """Flat, in a dtype that NumPy's reductions know. Empty for what is not numbers."""
    if array.dtype.kind in "iu" or array.dtype.name in ("float32", "float64"):
        return array.ravel()
    if array.dtype.kind == "c":
        return np.concatenate([array.real.ravel(), array.imag.ravel()])
    if array.dtype.name.startswith(("bool", "float", "bfloat", "int", "uint")):
        return array.ravel().astype(np.float32)
    return np.empty(0)
