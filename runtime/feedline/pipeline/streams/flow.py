"""The pieces that a lane is stacked from."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from feedline.errors import PipelineError
from feedline.pipeline.failures import describe, stage_failure
from feedline.pipeline.observer import Observer
from feedline.pipeline.skipping import Skip, too_many_skips
from feedline.pipeline.streams.passes import Passes

Saved = Any
"""A flow's cursor, as JSON. None is the flow's beginning."""


@dataclass(slots=True)
class Row:
    value: Any
    key: tuple[int, ...]
    """For its random generators."""
    number: int
    """Names the record that it came from, to an observer."""
    where: Callable[[], str | None]
    valid: bool = True


@dataclass(slots=True)
class Log:
    """What a lane's flows tell the lane."""

    observer: Observer | None = None
    replaying: bool = False
    """These rows were handed over before, so their bad records are no news."""
    skips: list[Skip] = field(default_factory=list)
    witnesses: dict[str, int] = field(default_factory=dict)
    _skips_by_stage: Counter[tuple[str, int]] = field(default_factory=Counter)

    def skipped(self, skip: Skip) -> None:
        if self.replaying:
            return
        # The reader keeps the epoch's count. This only stops a search through a lane that is all bad.
        self._skips_by_stage[skip.stage, skip.epoch] += 1
        if self._skips_by_stage[skip.stage, skip.epoch] > skip.limit:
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

    def passed(self, stage: str, row: Row) -> Row:
        if self.log.observer:
            self.log.observer.met(row.number, row.where)
            self.log.observer.passed(stage, row.value, row.number)
        return row

    def skip_or_raise(self, error: BaseException, stage: str, where: str | None, limit: int | None) -> None:
        if limit is None:
            raise stage_failure(error, stage, where=where and f"at {where}") from error
        self.log.skipped(Skip(stage, where or "a record", describe(error), self.epoch, limit))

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

    def mixed(self) -> int:
        return self.upstream.mixed()


Opener = Callable[[Course, Saved], Flow]
