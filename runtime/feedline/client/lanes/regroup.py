"""A stream's `tail="drop"`: as lanes end, the rows that still come are closed up into whole batches."""

from collections import deque

from feedline.client.feed import Feed, FeedWrapper
from feedline.client.lanes.book import Book
from feedline.errors import FeedlineError
from feedline.pipeline.failures import stage_failure
from feedline.pipeline.nest import FieldError
from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.skipping import Skip
from feedline.pipeline.streams.join import JOIN, Part, cut, join
from feedline.wire.delivery import Chunk


class RegroupingFeed(FeedWrapper):
    """Its positions count the rows handed over, and those of the feed beneath count the lanes' steps."""

    def __init__(self, feed: Feed, book: Book) -> None:
        super().__init__(feed)
        self._book = book
        self._expected: Position | None = None
        self._restart(None)

    def read(self, plan: Plan, position: Position) -> Chunk:
        chunk = self._next(plan, position, wait=True)
        assert chunk is not None
        return chunk

    def poll(self, plan: Plan, position: Position) -> Chunk | None:
        return self._next(plan, position, wait=False)

    def recover(self) -> None:
        self._restart(None)
        self._feed.recover()

    def _restart(self, position: Position | None) -> None:
        self._expected = position
        self._parts: deque[tuple[Part, list[Skip]]] = deque()
        self._rows = 0
        self._step: int | None = None  # the next to read from beneath
        self._ended = False
        self._last_skips: list[Skip] = []

    def _next(self, plan: Plan, position: Position, wait: bool) -> Chunk | None:
        if position != self._expected:
            self._restart(position)
        # A batch is held back until it is known whether another follows it.
        while self._rows < 2 * plan.batch and not self._ended:
            try:
                if not self._pull(plan, position, wait):
                    return None
            except FeedlineError:
                if self._rows < plan.batch:
                    raise
                break  # it will come again, at its own step
        self._expected, chunk = None, Chunk()
        try:
            while self._rows >= plan.batch and (
                self._ended or self._rows >= 2 * plan.batch or not chunk.data
            ):
                self._close_up(plan, chunk)
        except FieldError as error:
            raise stage_failure(error, JOIN) from error
        if self._ended:
            chunk.ends_epoch = True
            if dropped := [skip for _, skips in self._parts for skip in skips] + self._last_skips:
                chunk.skips.setdefault(max(0, len(chunk.data) - 1), []).extend(dropped)
        else:
            self._expected = plan.after(position, len(chunk.data))
        return chunk

    def _pull(self, plan: Plan, position: Position, wait: bool) -> bool:
        located = self._book.locate(plan, position) if self._step is None else (self._step, 0)
        step, unwanted = located
        beneath = Position(position.epoch, step * plan.batch)
        chunk = self._feed.read(plan, beneath) if wait else self._feed.poll(plan, beneath)
        if chunk is None:
            return False
        # Reading there has shown which lanes ended earlier, and so perhaps that the position lies further on.
        if self._step is None and self._book.locate(plan, position) != located:
            return True
        for index, data in enumerate(chunk.data):
            marks = chunk.valid.get(index)
            part = Part(data, plan.batch if marks is None else len(marks))
            skips = chunk.skips.get(index, [])
            if unwanted and not index:
                part, skips = cut(part, unwanted, plan.outline.collation)[1], []
            self._parts.append((part, skips))
            self._rows += part.rows
        self._step, self._ended = step + len(chunk.data), chunk.ends_epoch
        self._last_skips = [] if chunk.data else chunk.skips.get(0, [])
        return True

    def _close_up(self, plan: Plan, chunk: Chunk) -> None:
        parts, rows = [], 0
        while rows < plan.batch:
            part, skips = self._parts.popleft()
            if rows + part.rows > plan.batch:
                part, rest = cut(part, plan.batch - rows, plan.outline.collation)
                self._parts.appendleft((rest, []))
            if skips:
                chunk.skips.setdefault(len(chunk.data), []).extend(skips)
            parts.append(part)
            rows += part.rows
        self._rows -= rows
        chunk.data.append(join(parts, plan.outline.collation))
