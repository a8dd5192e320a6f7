"""Reads an indexed source's records, and applies the stages that keep them one for one."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.errors import BadRecordError, PipelineError
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.failures import USER_FAILURES, blames_record, describe, stage_failure
from feedline.pipeline.keys import part_seed
from feedline.pipeline.mixture import Mixture
from feedline.pipeline.observer import SEEDING, Observer
from feedline.pipeline.seeding import seed_generators
from feedline.pipeline.skipping import Origin, Skip
from feedline.pipeline.sources import Source
from feedline.pipeline.stages import Stage

Read = Callable[[], Any]


@dataclass(frozen=True, slots=True)
class Bad:
    """Takes the place of a record that is to be skipped."""

    skip: Skip


class RecordFunction:
    def __init__(self, pipeline: Pipeline, part: str | None = None) -> None:
        """`part` is the pipeline's name in a mix."""
        assert isinstance(pipeline.source, Source | Mixture)
        self._source = pipeline.source
        self._skip_limit = pipeline.skip_limit
        self._stages = stages = pipeline.leading_stages
        self._part = part
        # A mix's sources seed the generators for themselves.
        reads_purely = self._source.pure or isinstance(self._source, Mixture)
        self._pure = reads_purely and all(stage.pure for stage in stages)

    def compute(
        self, seed: int, epochs: list[int], records: list[int], draws: list[int], observer: Observer | None
    ) -> Iterator[Any]:
        """Each record in turn, or `Bad`. Stages run only as each is asked for."""
        source = self._source
        if isinstance(source, Mixture):
            mixed = self._mix(source, seed, epochs, records, observer)
            reads: Iterator[Read] = (functools.partial(_identity, value) for value in mixed)
        else:
            reads = self._reads(source, records, observer)
        keys = [(seed, *row) for row in zip(epochs, records, draws, strict=True)]
        by_stage = [stage.arguments(keys) for stage in self._stages]
        for key, read in zip(keys, reads, strict=True):
            yield self._compute_one(read, key, [*map(next, by_stage)], observer)

    def where(self, record: int) -> str | None:
        """What an error can say of a record beyond its index."""
        place = self._source.where(record) if isinstance(self._source, Source) else None
        return ", ".join(filter(None, [place, self._part and f"in the mix's {self._part!r}"])) or None

    def origin(self, record: int, epoch: int) -> Origin:
        own = f"/{self._part}" if self._part else ""
        if not isinstance(self._source, Mixture):
            return Origin(own, epoch)
        name, count = self._source.schedule.locate(record)
        return Origin(f"{own}/{name}", count // self._source.parts[name].order.rows)

    def _compute_one(
        self, read: Read, key: tuple[int, ...], arguments: list[tuple[Any, ...]], observer: Observer | None
    ) -> Any:
        _, epoch, record, _ = key
        stage: Stage | None = None
        try:
            if not self._pure:
                seed_generators(key)
                if observer:
                    observer.spent(SEEDING)
            value = read()
            if type(value) is Bad:
                return value
            if observer:
                observer.passed(self._source.name, value, record)
            for index, stage in enumerate(self._stages):
                value = stage.function(value, *arguments[index])
                if observer:
                    observer.passed(stage.name, value, record)
        except USER_FAILURES as error:
            name, limit = (stage.name, stage.skip_limit) if stage else (self._source.name, self._skip_limit)
            where = self.where(record)
            if limit is None or not (blames_record(error) if stage else isinstance(error, BadRecordError)):
                raise stage_failure(error, name, record, where) from error
            label = f"record {record}" + (f" ({where})" if where else "")
            return Bad(Skip(name, label, describe(error), self.origin(record, epoch), limit))
        return value

    def _reads(self, source: Source, records: list[int], observer: Observer | None) -> Iterator[Read]:
        try:
            values = source.read_many(records)
        except USER_FAILURES:
            values = None  # reading them one by one will name the record at fault
        if values is None:
            return source.reads(records)
        if len(values) != len(records):
            raise PipelineError(f"__getitems__ gave {len(values)} records for {len(records)}", source.name)
        if observer:
            observer.spent(source.name)
        return (functools.partial(_identity, value) for value in values)

    @staticmethod
    def _mix(
        mixture: Mixture, seed: int, epochs: list[int], rows: list[int], observer: Observer | None
    ) -> Iterator[Any]:
        """Within an epoch of the mix, each pass over one of its sources is an epoch of that source's."""
        turns, positions = [], defaultdict(list)
        for epoch, row in zip(epochs, rows, strict=True):
            name, count = mixture.schedule.locate(row)
            lap, position = divmod(count, mixture.parts[name].order.rows)
            turns.append((name, epoch, lap))
            positions[turns[-1]].append(position)
        values = {}
        for (name, epoch, lap), wanted in positions.items():
            part, own_seed = mixture.parts[name], part_seed(name, seed, epoch)
            records, draws = part.order.locate(np.array(wanted, np.uint64), own_seed, lap)
            values[name, epoch, lap] = RecordFunction(part, name).compute(
                own_seed, [lap] * len(wanted), records.tolist(), draws.tolist(), observer
            )
        return (next(values[turn]) for turn in turns)


def _identity(value: Any) -> Any:
    return value
