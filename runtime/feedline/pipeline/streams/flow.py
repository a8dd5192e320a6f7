"""The pieces that a lane is stacked from."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from feedline.errors import PipelineError
from feedline.pipeline.failures import describe, stage_failure
from feedline.pipeline.observer import Observer
from feedline.pipeline.skipping import Origin, Skip, too_many_skips
from feedline.pipeline.streams.passes import Passes

Saved = Any
"""A flow's cursor, as JSON. None is the flow's beginning."""


# An endless flow would otherwise be searched for ever. Beginning a lap counts as this many rows.
_MOST_FRUITLESS_ROWS = 1_000_000
_ROWS_PER_LAP = 100


@dataclass(slots=True)
class Row:
    value: Any
    key: tuple[int, ...]
    """For its random generators."""
    number: int
    """Names the record that it came from, to an observer."""
    where: Callable[[], str | None]
    origin: Origin


@dataclass(slots=True)
class Log:
    """What a lane's flows tell the lane."""

    observer: Observer | None = None
    replaying: bool = False
    """These rows were handed over before, so their bad records are no news."""
    skips: list[Skip] = field(default_factory=list)
    witnesses: dict[str, int] = field(default_factory=dict)
    laps: int = 0
    _skips_by_stage: Counter[tuple[str, Origin]] = field(default_factory=Counter)

    def skipped(self, skip: Skip) -> None:
        if self.replaying:
            return
        # The reader keeps the epoch's count. This only stops a search through a lane that is all bad.
        self._skips_by_stage[skip.stage, skip.origin] += 1
        if self._skips_by_stage[skip.stage, skip.origin] > skip.limit:
            raise too_many_skips(skip, skip.limit)
        self.skips.append(skip)

    def take_skips(self) -> list[Skip]:
        skips, self.skips = self.skips, []
        self._skips_by_stage.clear()
        return skips


@dataclass(frozen=True)
class Course:
    """One lane's share of one epoch."""

    seed: int
    epoch: int
    lane: int
    lanes: int
    log: Log
    passes: Passes
    part: str = ""
    """Its path among a mix's sources."""

    def aside(self) -> "Course":
        """For a look at rows that are not to be handed over as such."""
        return replace(self, log=Log(replaying=True))

    def skipped(self, skip: Skip) -> None:
        self.log.skipped(skip._replace(origin=Origin(self.part + skip.origin.part, skip.origin.epoch)))

    def passed(self, stage: str, row: Row) -> Row:
        if self.log.observer:
            self.log.observer.met(row.number, row.where)
            self.log.observer.passed(stage, row.value, row.number)
        return row

    def skip_or_raise(
        self, error: BaseException, stage: str, where: str | None, origin: Origin, limit: int | None
    ) -> None:
        if limit is None:
            raise stage_failure(error, stage, where=where and f"at {where}") from error
        self.skipped(Skip(stage, where or "a record", describe(error), origin, limit))

    def diverged(self, stage: str, what: str) -> PipelineError:
        return diverged(self.lane, what, stage)


def diverged(lane: int, what: str, stage: str | None = None) -> PipelineError:
    return PipelineError(
        f"lane {lane} replays differently from its first run: {what}. A stream must give the same records in "
        "the same order every time: look for changed files, unsorted listings, the clock, and random "
        "generators of its own",
        stage,
    )


class Flow(ABC):
    """Rows, one at a time. It is of no more use once it has raised."""

    endless = False

    @abstractmethod
    def next(self) -> Row | None:
        """None at the end, and from then on."""

    @abstractmethod
    def save(self) -> Saved:
        """A flow that is built from this goes on with the next row."""

    def skip(self, rows: int) -> int:
        """Pass over up to `rows` rows, with as little work as can be. Returns how many there were."""
        for count in range(rows):
            if self.next() is None:
                return count
        return rows

    def surely_has_more(self) -> bool:
        """True if another row is known to exist without computing it."""
        return False

    def mixed(self) -> int:
        """How far into a mix's schedule `save` has got, in rows of all lanes."""
        return 0


class Downstream(Flow):
    """A flow that draws on one other."""

    upstream: Flow
    _course: Course

    def _draw_on(self, upstream: Flow) -> None:
        self.upstream, self.endless = upstream, upstream.endless

    def _search(self, stage: str) -> Iterator[None]:
        """Allows turn after turn of looking for the next row."""
        log = self._course.log
        laps = log.laps
        for rows in itertools.count():
            if self.endless and rows + _ROWS_PER_LAP * (log.laps - laps) > _MOST_FRUITLESS_ROWS:
                raise PipelineError(f"a stream cannot repeat, since {rows} records on end gave no row", stage)
            yield

    def mixed(self) -> int:
        return self.upstream.mixed()


Opener = Callable[[Course, Saved], Flow]
