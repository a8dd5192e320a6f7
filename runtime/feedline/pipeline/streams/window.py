"""A shuffle of rows that have already been computed."""

from feedline.pipeline.digest import digest
from feedline.pipeline.keys import first_window, window_order
from feedline.pipeline.streams.flow import Course, Downstream, Opener, Row, Saved

_START: Saved = (None, 0, 0, 0)


class Window(Downstream):
    """Takes `size` rows, gives them all in a keyed order, and takes the next. A cursor replays one window."""

    def __init__(self, upstream: Opener, size: int, course: Course, saved: Saved) -> None:
        self._before, self._number, given, expected = saved or _START
        self._draw_on(upstream(course, self._before))
        self._size, self._course = size, course
        self._rows: list[Row] = []  # the next one is last
        self._given = self._digest = 0
        if given:
            self._fill()
            if given > len(self._rows) or self._digest != expected:
                raise course.diverged("shuffle", "a window holds other records")
            del self._rows[-given:]
            self._given = given

    def next(self) -> Row | None:
        if not self._rows:
            self._before, self._number = self.upstream.save(), self._number + bool(self._given)
            self._fill()
        if not self._rows:
            return None
        self._given += 1
        return self._rows.pop()

    def save(self) -> Saved:
        if self._rows:
            return [self._before, self._number, self._given, self._digest]
        return [self.upstream.save(), self._number + bool(self._given), 0, 0]

    def surely_has_more(self) -> bool:
        return bool(self._rows)

    def _fill(self) -> None:
        course, rows = self._course, list[Row]()
        self._given = self._digest = 0
        key = (course.seed, course.epoch, course.lane, self._number)
        size = self._size if self._number else first_window(self._size, key)
        while len(rows) < size and (row := self.upstream.next()):
            rows.append(row)
            self._digest = digest(row.value, self._digest)
        self._rows = [rows[index] for index in window_order(len(rows), key).tolist()]
        # Above laps, an epoch's rows all come before the next one's, so that a mix can tell when it is over.
        if self.endless and not any(row.origin.part for row in rows):
            self._rows.sort(key=lambda row: -row.origin.epoch)
