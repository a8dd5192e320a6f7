"""Any number of rows from each."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from feedline.pipeline.digest import digest
from feedline.pipeline.failures import USER_FAILURES, stage_failure
from feedline.pipeline.seeding import seed_generators
from feedline.pipeline.stages import Stage
from feedline.pipeline.streams.flow import Course, Downstream, Opener, Row, Saved

_END = object()

_START: Saved = (None, 0, 0)


class FlatMap(Downstream):
    """Its cursor stands before the record at hand, with how many rows that has given, and their digest."""

    def __init__(self, upstream: Opener, stage: Stage, course: Course, saved: Saved) -> None:
        self._before, given, expected = saved or _START
        self._draw_on(upstream(course, self._before))
        self._stage, self._course = stage, course
        self._parent: Row | None = None
        self._children: Iterator[Any] | None = None
        self._given = self._digest = 0
        if given:
            self._parent = self.upstream.next()
            if not all(self._next_child() for _ in range(given)) or self._digest != expected:
                raise course.diverged(stage.name, "a record gives other rows")

    def next(self) -> Row | None:
        search = self._search(self._stage.name)
        while not (row := self._next_child()):
            next(search)
            self._before, self._children, self._given, self._digest = self.upstream.save(), None, 0, 0
            self._parent = self.upstream.next()
            if self._parent is None:
                return None
        return self._course.passed(self._stage.name, row)

    def save(self) -> Saved:
        return [self._before, self._given, self._digest]

    def _next_child(self) -> Row | None:
        parent = self._parent
        if parent is None:
            return None
        key = (*parent.key, self._given)
        try:
            # For each row, since other records' code runs while a generator is suspended.
            if not self._stage.pure:
                seed_generators(key)
            if self._children is None:
                self._children = _iterate(self._stage.apply(parent.value, key))
            value = next(self._children, _END)
        except USER_FAILURES as error:
            raise stage_failure(error, self._stage.name, where=f"at {parent.where()}") from error
        if value is _END:
            return None
        self._given, self._digest = self._given + 1, digest(value, self._digest)
        return Row(value, key, parent.number, parent.where, parent.origin)


def _iterate(rows: Iterable[Any] | None) -> Iterator[Any]:
    if rows is None or isinstance(rows, str | bytes | Mapping):
        raise TypeError(f"flat_map's function must return or yield rows, not a {type(rows).__name__}")
    return iter(rows)
