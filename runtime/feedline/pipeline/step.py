"""Computes one step: reads its records, applies the stages, and collates."""

import traceback
from collections.abc import MutableMapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.devices.cupy_backend import CupyDevice
from feedline.devices.lookup import find_device
from feedline.errors import DeviceError, PipelineError
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.collate import collate
from feedline.pipeline.keys import gpu_seed
from feedline.pipeline.nest import FieldError, detach, to_plain
from feedline.pipeline.observer import COLLATE, SEEDING, Observer
from feedline.pipeline.plan import Plan
from feedline.pipeline.rows import Rows
from feedline.pipeline.seeding import borrowed_generators, seed_generators
from feedline.pipeline.sources import ArraySource
from feedline.pipeline.stages import Batching, Stage

# A stray sys.exit() in a stage must not end the worker.
USER_FAILURES = (Exception, SystemExit)

_UNREAD = object()


class StepFunction:
    """`shortcuts` change no bytes, but an observer then sees less."""

    def __init__(self, pipeline: Pipeline, plan: Plan, shortcuts: bool = True) -> None:
        self._pipeline = pipeline
        self._plan = plan
        self._pure = pipeline.pure
        self._records_pure = pipeline.source.pure and all(stage.pure for stage in pipeline.record_stages)
        source, batching = pipeline.source, pipeline.batching
        # Rows that reach the default collate untouched can be gathered straight from their arrays.
        untouched = shortcuts and not pipeline.record_stages and not (batching and batching.collate)
        self._arrays = source if untouched and isinstance(source, ArraySource) and source.gathers else None

        self.stacked_step_bytes: int | None = None
        """A step's size, if steps can be made by `stack`."""
        if self._arrays and not pipeline.batch_stages and not (batching and batching.mask):
            self.stacked_step_bytes = self._arrays.record_bytes * plan.rank_rows

    def stack(self, records: NDArray[np.int64]) -> Any:
        """Whole steps, one for each row of `records`."""
        assert self._arrays is not None
        return self._arrays.gather(records if self._pipeline.batching else records[:, 0])

    def compute(self, rows: Rows, observer: Observer | None) -> Any:
        if self._pure:
            return self._compute(rows, observer)
        with borrowed_generators():
            return self._compute(rows, observer)

    def _compute(self, rows: Rows, observer: Observer | None) -> Any:
        if self._pipeline.batching:
            records = None if self._arrays else self._records(rows, observer)
            return self._batch(self._pipeline.batching, rows, records, observer)
        (record,) = self._records(rows, observer)
        try:
            return to_plain(record)
        except USER_FAILURES as error:
            raise stage_failure(error, self._pipeline.stage_names[-1], int(rows.records[0])) from error

    def _records(self, rows: Rows, observer: Observer | None) -> list[Any]:
        source, stages, seed = self._pipeline.source, self._pipeline.record_stages, self._plan.reading.seed
        indices = rows.records.tolist()
        if observer:
            observer.chose(indices)
        values = self._read_together(indices) or [_UNREAD] * len(indices)
        if observer and values[0] is not _UNREAD:
            observer.spent(source.name)  # on all the records together
        results = []
        for value, epoch, record, draw in zip(
            values, rows.epochs.tolist(), indices, rows.draws.tolist(), strict=True
        ):
            key, name = (seed, epoch, record, draw), source.name
            try:
                if not self._records_pure:
                    seed_generators(key)
                    if observer:
                        observer.spent(SEEDING)
                if value is _UNREAD:
                    value = source.read(record)
                if observer:
                    observer.passed(name, value, record)
                for stage in stages:
                    name = stage.name
                    value = stage.apply(value, key)
                    if observer:
                        observer.passed(name, value, record)
            except USER_FAILURES as error:
                raise stage_failure(error, name, record) from error
            results.append(value)
        return results

    def _read_together(self, indices: list[int]) -> list[Any] | None:
        source = self._pipeline.source
        try:
            values = source.read_many(indices)
        except USER_FAILURES:
            return None  # reading them one by one will name the record at fault
        if values is not None and len(values) != len(indices):
            raise PipelineError(f"__getitems__ gave {len(values)} records for {len(indices)}", source.name)
        return values

    def _batch(
        self, batching: Batching, rows: Rows, records: list[Any] | None, observer: Observer | None
    ) -> Any:
        stages = self._pipeline.batch_stages
        key = (self._plan.reading.seed, int(rows.epochs[0]), int(rows.positions[0]))
        name = batching.collate.name if batching.collate else COLLATE
        if not self._pure:
            seed_generators(key)
        try:
            if batching.collate:
                data = batching.collate.apply(records, key)
            else:
                data = self._arrays.gather(rows.records) if self._arrays else collate(records or [])
                data = detach(data) if stages else data
            if batching.mask:
                _add_mask(data, batching.mask, rows.positions < self._plan.rows)
            if observer:
                observer.passed(name, data)
            if stages and not self._pure:
                self._seed_gpus(key)
            for stage in stages:
                name = stage.name
                data = _apply_on_gpu(stage, data, key, observer) if stage.gpu else stage.apply(data, key)
                if observer:
                    observer.passed(name, data)
            return to_plain(data)
        except USER_FAILURES as error:
            raise stage_failure(error, name, None, rows.records.tolist()) from error

    def _seed_gpus(self, key: tuple[int, ...]) -> None:
        drawing = (stage for stage in self._pipeline.batch_stages if stage.gpu and not stage.pure)
        for index, gpu in enumerate(dict.fromkeys(map(_gpu_of, drawing))):
            gpu.seed(gpu_seed(index, key))


def _gpu_of(stage: Stage) -> CupyDevice:
    gpu = find_device(stage.gpu)
    assert isinstance(gpu, CupyDevice)
    return gpu


def _apply_on_gpu(stage: Stage, data: Any, key: tuple[int, ...], observer: Observer | None) -> Any:
    gpu = _gpu_of(stage)
    # Timing makes the stage wait for its kernels, so only a watched step pays for it.
    with gpu.running(seeded=not stage.pure, timed=observer is not None) as timing:
        data = stage.apply(data, key)
    if observer:
        observer.ran_on_gpu(stage.name, str(gpu.name), timing[0])
    return data


def _add_mask(data: Any, field: str, valid: NDArray[np.bool_]) -> None:
    if not isinstance(data, MutableMapping):
        raise TypeError(
            f"mask={field!r} needs a batch that is a dict; map each record to a dict, "
            "or read the marks from loader.steps()"
        )
    if field in data:
        raise FieldError((field,), "is already in the batch; give the mask another name")
    data[field] = valid


def stage_failure(
    error: BaseException, stage: str | None, record: int | None = None, batch: list[int] | None = None
) -> PipelineError:
    reason = str(error) if isinstance(error, FieldError | DeviceError) else f"{type(error).__name__}: {error}"
    if batch:
        more = f" and {len(batch) - 8} more" if len(batch) > 8 else ""
        reason += f" (in the batch of records {', '.join(map(str, batch[:8]))}{more})"
    return PipelineError(reason, stage, record, "".join(traceback.format_exception(error)))
