"""A lane that begins its next epoch as soon as one ends."""

from dataclasses import replace

from feedline.errors import PipelineError
from feedline.pipeline.skipping import Origin
from feedline.pipeline.streams.flow import Course, Downstream, Flow, Opener, Row, Saved

_START: Saved = (0, None)


class Laps(Downstream):
    """In each lap it reads the next lane's share.

    So each share of each epoch is still read once, no lane stays empty, and a short share is not repeated
    more often than a long one.
    """

    endless = True

    def __init__(self, upstream: Opener, course: Course, saved: Saved) -> None:
        self._open, self._course = upstream, course
        self._laps, inner = saved or _START
        self.upstream = self._open_share(self._laps, inner)
        self._empty_laps = 0

    def next(self) -> Row | None:
        while not (row := self.upstream.next()):
            self._turn_over()
        self._empty_laps, row.origin = 0, Origin("", self._course.epoch + self._laps)
        return row

    def save(self) -> Saved:
        return [self._laps, self.upstream.save()]

    def skip(self, rows: int) -> int:
        left = rows
        while left:
            if skipped := self.upstream.skip(left):
                self._empty_laps, left = 0, left - skipped
            else:
                self._turn_over()
        return rows

    def surely_has_more(self) -> bool:
        return True

    def _turn_over(self) -> None:
        course = self._course
        self._laps, self._empty_laps, course.log.laps = (
            self._laps + 1,
            self._empty_laps + 1,
            course.log.laps + 1,
        )
        if self._empty_laps > course.lanes:
            self._empty_laps = 0
            if not any(self._open_share(shift, None, aside=True).skip(1) for shift in range(course.lanes)):
                raise PipelineError("a stream cannot repeat, since a whole epoch of it gave no record")
        self.upstream = self._open_share(self._laps, None)

    def _open_share(self, shift: int, saved: Saved, aside: bool = False) -> Flow:
        course = self._course.aside() if aside else self._course
        lane = (course.lane + shift) % course.lanes
        return self._open(replace(course, epoch=course.epoch + self._laps, lane=lane), saved)
