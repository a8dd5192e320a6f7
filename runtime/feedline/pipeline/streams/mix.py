"""A lane of a mix, drawing on the same lane of each source."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from feedline.errors import PipelineError
from feedline.pipeline.keys import part_seed
from feedline.pipeline.schedule import Schedule
from feedline.pipeline.streams.flow import Course, Flow, Opener, Row, Saved
from feedline.pipeline.streams.laps import Laps

_START: Saved = (0, False, {})


class Mix(Flow):
    """Its cursor has a source only once that has given a row, so later ones can still be added.

    It ends when a source does, or with `until_all`, when every source has been round once.
    """

    def __init__(
        self, parts: Mapping[str, Opener], schedule: Schedule, until_all: bool, course: Course, saved: Saved
    ) -> None:
        self._parts, self._schedule, self._until_all, self._course = parts, schedule, until_all, course
        self._turn, self._ended, begun = saved or _START
        self._flows = {name: self._open(name, inner) for name, inner in begun.items()}

    def next(self) -> Row | None:
        if self._ended:
            return None
        course = self._course
        number = self._turn * course.lanes + course.lane
        name = self._schedule.pick(self._turn, course.lane, course.lanes)
        if name not in self._flows:
            self._flows[name] = self._open(name, None)
        try:
            row = self._flows[name].next()
        except PipelineError as error:
            reason = f"{error.reason} (in the mix's {name!r})"
            raise PipelineError(reason, error.stage, error.record, error.traceback) from error.__cause__
        if row is None or (
            self._until_all and all(map(self._has_lapped, self._schedule.sources_from(number)))
        ):
            self._ended = True
            return None
        self._turn += 1
        key, where = (course.seed, course.epoch, number), functools.partial(_where, row.where, name)
        # A source with fewer records than there are lanes is shared on purpose, so its rows count.
        return course.passed("mix", Row(row.value, key, number, where))

    def save(self) -> Saved:
        return [self._turn, self._ended, {name: flow.save() for name, flow in self._flows.items()}]

    def mixed(self) -> int:
        return int(self._turn) * self._course.lanes

    def _open(self, name: str, saved: Saved) -> Flow:
        course = self._course
        return self._parts[name](
            replace(course, seed=part_seed(name, course.seed, course.epoch), epoch=0), saved
        )

    def _has_lapped(self, name: str) -> bool:
        flow = self._flows.get(name)
        return isinstance(flow, Laps) and flow.has_lapped


def _where(within: Callable[[], str | None], name: str) -> str:
    return f"{within()}, in the mix's {name!r}"
