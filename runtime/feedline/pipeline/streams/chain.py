"""The stages that make at most one row of each: map, random_map and filter."""

from collections.abc import Sequence

from feedline.pipeline.failures import USER_FAILURES, blames_record
from feedline.pipeline.keys import FOR_CHAIN
from feedline.pipeline.observer import SEEDING
from feedline.pipeline.seeding import seed_generators
from feedline.pipeline.stages import Stage
from feedline.pipeline.streams.flow import Course, Downstream, Opener, Row, Saved


class Chain(Downstream):
    """It adds nothing to the cursor, so a state outlives a new `map`."""

    def __init__(self, upstream: Opener, stages: Sequence[Stage], course: Course, saved: Saved) -> None:
        self._draw_on(upstream(course, saved))
        self._stages, self._course = stages, course
        self._pure = all(stage.pure for stage in stages)
        self._keeps_all = all(stage.kind != "filter" and stage.skip_limit is None for stage in stages)

    def next(self) -> Row | None:
        search = self._search(self._stages[-1].name)
        while (row := self.upstream.next()) and not self._apply(row):
            next(search)
        return row

    def save(self) -> Saved:
        return self.upstream.save()

    def skip(self, rows: int) -> int:
        return self.upstream.skip(rows) if self._keeps_all else super().skip(rows)

    def surely_has_more(self) -> bool:
        return self._keeps_all and self.upstream.surely_has_more()

    def _apply(self, row: Row) -> bool:
        course = self._course
        if not self._pure:
            seed_generators((*row.key, FOR_CHAIN))
            if course.log.observer:
                course.log.observer.spent(SEEDING)
        for stage in self._stages:
            try:
                result = stage.apply(row.value, row.key)
                kept = stage.kind != "filter" or bool(result)
            except USER_FAILURES as error:
                limit = stage.skip_limit if blames_record(error) else None
                course.skip_or_raise(error, stage.name, row.where(), row.origin, limit)
                return False
            if not kept:
                if course.log.observer:
                    course.log.observer.spent(stage.name)
                return False
            if stage.kind != "filter":
                row.value = result
            course.passed(stage.name, row)
        return True
