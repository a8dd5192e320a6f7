"""A lane of a mix, drawing on the same lane of each source."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

from feedline.errors import PipelineError
from feedline.pipeline.arguments import MAX_COUNT
from feedline.pipeline.keys import part_seed
from feedline.pipeline.schedule import Schedule
from feedline.pipeline.skipping import Origin
from feedline.pipeline.streams.flow import Course, Flow, Opener, Row, Saved

_START: Saved = (0, False, {}, [])


class Mix(Flow):
    """Its cursor has a source only once that has given a row, so later ones can still be added."""

    def __init__(
        self,
        parts: Mapping[str, Opener],
        schedule: Schedule,
        until: Literal["first", "all"] | None,
        course: Course,
        saved: Saved,
    ) -> None:
        """Unless it ends with the first of them, the parts must be endless."""
        self._parts, self._schedule, self._until, self._course = parts, schedule, until, course
        self.endless = until is None
        self._turn, self._ended, begun, lapped = saved or _START
        self._flows = {name: self._open(name, inner) for name, inner in begun.items()}
        self._lapped = set(lapped)

    def next(self) -> Row | None:
        if self._ended:
            return None
        course = self._course
        name = self._schedule.pick(self._turn, course.lane, course.lanes)
        row = self._draw(name)
        if row and row.origin.epoch and self._until == "all":
            self._lapped.add(name)
        if row is None or (self._lapped and self._lapped >= self._schedule.sources_from(self._number)):
            self._ended = True
            return None
        number, self._turn = self._number, self._turn + 1
        key, where = (course.seed, course.epoch, number), functools.partial(_where, row.where, name)
        origin = Origin(f"/{name}{row.origin.part}", row.origin.epoch)
        return course.passed("mix", Row(row.value, key, number, where, origin))

    def save(self) -> Saved:
        flows = {name: flow.save() for name, flow in self._flows.items()}
        return [self._turn, self._ended, flows, sorted(self._lapped)]

    def mixed(self) -> int:
        # Once today's sources are all done, whether the lane goes on depends on all that is scheduled.
        if self._lapped and self._lapped >= self._schedule.sources_at(self._number):
            return MAX_COUNT
        return int(self._turn + self._ended) * self._course.lanes

    @property
    def _number(self) -> int:
        return int(self._turn) * self._course.lanes + self._course.lane

    def _draw(self, name: str) -> Row | None:
        try:
            if name not in self._flows:
                self._flows[name] = self._open(name, None)
            return self._flows[name].next()
        except PipelineError as error:
            reason = f"{error.reason} (in the mix's {name!r})"
            raise PipelineError(reason, error.stage, error.record, error.traceback) from error.__cause__

    def _open(self, name: str, saved: Saved) -> Flow:
        course = self._course
        seed = part_seed(name, course.seed, course.epoch)
        return self._parts[name](replace(course, seed=seed, epoch=0, part=f"{course.part}/{name}"), saved)


def _where(within: Callable[[], str | None], name: str) -> str:
    return f"{within()}, in the mix's {name!r}"
