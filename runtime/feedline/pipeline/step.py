"""Computes one step of an indexed pipeline."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import PipelineError
from feedline.pipeline.batches import BatchFunction
from feedline.pipeline.block import Block
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.failures import USER_FAILURES, stage_failure
from feedline.pipeline.keys import stand_in_offset
from feedline.pipeline.nest import to_plain
from feedline.pipeline.observer import Observer
from feedline.pipeline.plan import Plan
from feedline.pipeline.records import Bad, RecordFunction
from feedline.pipeline.rows import Rows
from feedline.pipeline.skipping import Skip
from feedline.pipeline.sources import ArraySource

_STAND_IN_ATTEMPTS = 256
# An endless mix has no last row to choose up to.
_FARTHEST_STAND_IN = 1 << 20
_RECORDS_NAMED = 8


class StepFunction:
    """`shortcuts` change no bytes, but an observer then sees less."""

    def __init__(self, pipeline: Pipeline, plan: Plan, shortcuts: bool = True) -> None:
        self._pipeline = pipeline
        self._plan = plan
        source, batching = pipeline.source, pipeline.batching
        self._records = RecordFunction(pipeline)
        self._batch = BatchFunction(pipeline) if batching else None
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

    def compute(self, rows: Rows, skips: list[Skip], observer: Observer | None) -> Block:
        """Adds the step's bad records to `skips`."""
        valid = rows.positions < self._plan.rows
        if self._batch:
            key = (self._plan.reading.seed, int(rows.epochs[0]), int(rows.positions[0]))
            records = (
                functools.partial(self._arrays.gather, rows.records)
                if self._arrays
                else self._read(rows, valid, skips, observer)
            )
            data = self._batch.compute(records, valid, key, observer, lambda: _naming(rows.records.tolist()))
        else:
            (record,) = self._read(rows, valid, skips, observer)
            try:
                data = to_plain(record)
            except USER_FAILURES as error:
                raise stage_failure(error, self._pipeline.stage_names[-1], int(rows.records[0])) from error
        return Block(data, None if valid[-1] and not skips else valid)

    def _read(
        self, rows: Rows, valid: NDArray[np.bool_], skips: list[Skip], observer: Observer | None
    ) -> list[Any]:
        seed, epochs, records = self._plan.reading.seed, rows.epochs.tolist(), rows.records.tolist()
        if observer:
            observer.chose(records)
        values = list(self._records.compute(seed, epochs, records, rows.draws.tolist(), observer))
        for row, value in enumerate(values):
            if type(value) is Bad:
                values[row] = self._stand_in(epochs[row], int(rows.positions[row]), value.skip)
                # As padding, it has been counted at its own position.
                skips += [value.skip] if valid[row] else []
                valid[row] = False
        return values

    def _stand_in(self, epoch: int, position: int, skip: Skip) -> Any:
        seed, rows = self._plan.reading.seed, self._plan.rows
        span = _FARTHEST_STAND_IN if self._plan.endless else rows
        for attempt in range(_STAND_IN_ATTEMPTS):
            other = (position + stand_in_offset(position, attempt) % span) % rows
            record, draw = self._pipeline.order.locate(np.array([other], np.uint64), seed, epoch)
            (value,) = self._records.compute(seed, [epoch], record.tolist(), draw.tolist(), None)
            if type(value) is not Bad:
                return value
        raise PipelineError(
            f"{skip.record} is bad, and so are {_STAND_IN_ATTEMPTS} stand-ins for it: {skip.reason}",
            skip.stage,
        )


def _naming(records: list[int]) -> str:
    more = f" and {len(records) - _RECORDS_NAMED} more" if len(records) > _RECORDS_NAMED else ""
    return f"in the batch of records {', '.join(map(str, records[:_RECORDS_NAMED]))}{more}"
