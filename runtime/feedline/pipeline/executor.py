"""Computes steps. A trainer's process and a worker's both use this, so their bytes are the same."""

import traceback
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import PipelineError
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.collate import collate
from feedline.pipeline.nest import FieldError, detach, to_plain
from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.rows import Rows, locate_rows
from feedline.pipeline.seeding import borrowed_generators, seed_generators
from feedline.pipeline.sources import ArraySource
from feedline.pipeline.stages import Batching

BLOCK_BYTES = 4 << 20
"""The most that a block of several stacked steps holds."""

_ROWS_LOCATED_AT_ONCE = 1 << 15
_EPOCHS_LOCATED_AT_ONCE = 8
_UNREAD = object()
# A stray sys.exit() in a stage must not end the worker.
USER_FAILURES = (Exception, SystemExit)


@dataclass(frozen=True, slots=True)
class Block:
    """One step, or several that are stacked along a new first axis.

    `data` is a plain nest that may hold deferred arrays. Unless the pipeline is pure, it may also point
    into buffers that user code writes again, so copy it before any more of that code runs.
    """

    data: Any
    valid: NDArray[np.bool_] | None = None  # None when every row is valid
    stacked: int = 0

    @property
    def steps(self) -> int:
        return self.stacked or 1


class Executor:
    def __init__(self, pipeline: Pipeline, plan: Plan) -> None:
        self._pipeline = pipeline
        self._plan = plan
        self._pure = pipeline.pure
        self._records_pure = pipeline.source.pure and all(stage.pure for stage in pipeline.record_stages)
        source, batching = pipeline.source, pipeline.batching
        # Rows that reach the default collate untouched can be gathered straight from their arrays.
        untouched = not pipeline.record_stages and not (batching and batching.collate)
        self._arrays = source if untouched and isinstance(source, ArraySource) and source.gathers else None

    def run(self, start: Position, steps: int) -> Iterator[Block]:
        """Yield `steps` steps from `start`, each computed when it is asked for."""
        plan = self._plan
        # Each epoch has keys of its own, so looking far ahead in a tiny dataset would delay the first step.
        epochs_worth = _EPOCHS_LOCATED_AT_ONCE * plan.rows // plan.batch
        at_once = max(1, min(_ROWS_LOCATED_AT_ONCE // plan.rank_rows, epochs_worth))
        for done in range(0, steps, at_once):
            position, count = plan.after(start, done), min(at_once, steps - done)
            rows = locate_rows(self._pipeline.order, plan, position, count)
            whole = count if plan.reading.repeat else min(count, (plan.rows - position.row) // plan.batch)
            first_single = 0
            for block in self._stacked_blocks(rows.records[:whole]):
                first_single += block.steps
                yield block
            for index in range(first_single, count):
                yield self._step(rows.step(index, plan.rows_in_step(position.row + index * plan.batch)))

    def _stacked_blocks(self, records: NDArray[np.int64]) -> Iterator[Block]:
        """Many steps at a time, where no code has to run for each one."""
        batching = self._pipeline.batching
        if not self._arrays or self._pipeline.batch_stages or (batching and batching.mask):
            return
        per_block = max(1, BLOCK_BYTES // max(1, self._arrays.record_bytes * self._plan.rank_rows))
        for first in range(0, len(records), per_block):
            part = records[first : first + per_block]
            yield Block(self._arrays.gather(part if batching else part[:, 0]), stacked=len(part))

    def _step(self, rows: Rows) -> Block:
        valid = None if rows.positions[-1] < self._plan.rows else rows.positions < self._plan.rows
        if self._pure:
            return Block(self._compute(rows), valid)
        with borrowed_generators():
            return Block(self._compute(rows), valid)

    def _compute(self, rows: Rows) -> Any:
        batching = self._pipeline.batching
        if batching is None:
            (record,) = self._records(rows)
            try:
                return to_plain(record)
            except USER_FAILURES as error:
                raise stage_failure(error, self._last_stage_name(), int(rows.records[0])) from error
        records = None if self._arrays else self._records(rows)
        key = (self._plan.reading.seed, int(rows.epochs[0]), int(rows.positions[0]))
        if not self._pure:
            seed_generators(key)
        return self._batch(batching, rows, records, key)

    def _records(self, rows: Rows) -> list[Any]:
        indices = rows.records.tolist()
        values = self._read_together(indices) or [_UNREAD] * len(indices)
        seeds = [self._plan.reading.seed] * len(indices)
        keys = zip(seeds, rows.epochs.tolist(), indices, rows.draws.tolist(), strict=True)
        return list(map(self._record, values, keys))

    def _read_together(self, indices: list[int]) -> list[Any] | None:
        source = self._pipeline.source
        try:
            values = source.read_many(indices)
        except USER_FAILURES:
            return None  # reading them one by one will name the record at fault
        if values is not None and len(values) != len(indices):
            raise PipelineError(f"__getitems__ gave {len(values)} records for {len(indices)}", source.name)
        return values

    def _record(self, value: Any, key: tuple[int, int, int, int]) -> Any:
        record = key[2]
        stage = None
        if not self._records_pure:
            seed_generators(key)
        try:
            if value is _UNREAD:
                value = self._pipeline.source.read(record)
            for stage in self._pipeline.record_stages:
                value = stage.apply(value, key)
        except USER_FAILURES as error:
            raise stage_failure(error, (stage or self._pipeline.source).name, record) from error
        return value

    def _batch(self, batching: Batching, rows: Rows, records: list[Any] | None, key: tuple[int, ...]) -> Any:
        name = batching.collate.name if batching.collate else "collate"
        try:
            if batching.collate:
                data = batching.collate.apply(records, key)
            else:
                data = self._arrays.gather(rows.records) if self._arrays else collate(records or [])
                data = detach(data) if self._pipeline.batch_stages else data
            if batching.mask:
                _add_mask(data, batching.mask, rows.positions < self._plan.rows)
            for stage in self._pipeline.batch_stages:
                name = stage.name
                data = stage.apply(data, key)
            return to_plain(data)
        except USER_FAILURES as error:
            raise stage_failure(error, name, None, rows.records.tolist()) from error

    def _last_stage_name(self) -> str:
        stages = self._pipeline.record_stages
        return stages[-1].name if stages else self._pipeline.source.name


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
    reason = str(error) if isinstance(error, FieldError) else f"{type(error).__name__}: {error}"
    if batch:
        more = f" and {len(batch) - 8} more" if len(batch) > 8 else ""
        reason += f" (in the batch of records {', '.join(map(str, batch[:8]))}{more})"
    return PipelineError(reason, stage, record, "".join(traceback.format_exception(error)))
