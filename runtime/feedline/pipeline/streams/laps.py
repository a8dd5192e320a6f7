"""A lane that begins its next epoch as soon as one ends."""

from dataclasses import replace

from feedline.errors import PipelineError
from feedline.pipeline.streams.flow import Course, Downstream, Flow, Opener, Row, Saved

_START: Saved = (0, 0, False, None)


class Laps(Downstream):
    """A lane with nothing in some epoch repeats the next lane's rows for that epoch, marked invalid."""

    def __init__(self, upstream: Opener, course: Course, saved: Saved) -> None:
        self._open, self._course = upstream, course
        self.laps, self._borrowed, self._fruitful, inner = saved or _START
        self.upstream = self._open_lap(inner)

    def next(self) -> Row | None:
        while not (row := self.upstream.next()):
            self._turn_over()
        self._fruitful = True
        row.valid = row.valid and not self._borrowed
        return row

    def save(self) -> Saved:
        return [self.laps, self._borrowed, self._fruitful, self.upstream.save()]

    def skip(self, rows: int) -> int:
        left = rows
        while left:
            if skipped := self.upstream.skip(left):
                self._fruitful, left = True, left - skipped
            else:
                self._turn_over()
        return rows

    def surely_has_more(self) -> bool:
        return True

    @property
    def has_lapped(self) -> bool:
        """Whether the lane's own first epoch is over."""
        return bool(self.laps or self._borrowed)

    @property
    def own_upstream(self) -> Flow | None:
        return None if self._borrowed else self.upstream

    def _turn_over(self) -> None:
        if self._fruitful:
            self.laps, self._borrowed, self._fruitful = self.laps + 1, 0, False
        elif self._borrowed + 1 < self._course.lanes:
            self._borrowed += 1
        else:
            raise PipelineError("a stream cannot repeat, since a whole epoch of it gave no record")
        self.upstream = self._open_lap(None)

    def _open_lap(self, saved: Saved) -> Flow:
        course = self._course
        lane = (course.lane + self._borrowed) % course.lanes
        return self._open(replace(course, epoch=course.epoch + self.laps, lane=lane), saved)
