"""Hands a feed's steps to the trainer, one loop at a time, and moves the cursor as it does."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.client.cursor import Cursor
from feedline.client.feed import Feed
from feedline.client.lanes.book import Book
from feedline.client.skips import SkipLedger
from feedline.errors import FeedlineError
from feedline.pipeline.plan import Plan
from feedline.wire.delivery import Chunk


@dataclass(frozen=True, slots=True)
class Step:
    """One rank's part of a global batch."""

    data: Any
    valid: Any
    """A bool for each row, False for padding, in an array that is placed like the data."""
    epoch: int
    index: int
    """The step's number within its epoch, or within the whole run under `repeat`. `seek` takes it."""


class Handover:
    """What a loader's loops share."""

    def __init__(self, max_errors: int | None) -> None:
        self.cursor = Cursor()
        self.book = Book()
        self.skips = SkipLedger(max_errors)
        self.feed: Feed | None = None
        self.closed = False
        self.owner: int | None = None  # the process whose threads the feed depends on, if it has any
        self.wait_seconds = 0.0
        self.first_fetch: float | None = None
        self.moved()

    def moved(self) -> None:
        self.loop: object = None  # the token of the one loop that may go on
        self._hold(Chunk())

    def require_open(self) -> None:
        if self.closed:
            raise FeedlineError("the loader is closed")
        if self.owner and self.owner != os.getpid():
            raise FeedlineError("this loader was opened before a fork; make a new one in the child process")

    def begin_loop(self, plan: Plan, token: object) -> int:
        """Returns how many steps it has, or for a stream a number that it will not reach."""
        self.require_open()
        before = self.cursor.position
        steps = self.cursor.begin_loop(plan)
        if self.cursor.position != before:
            self.moved()
        if self.cursor.row == 0:
            self.skips.new_epoch()
        self.loop, self.ready = token, self.taken
        return steps

    def prepare(self, plan: Plan) -> int | None:
        """Have the next step ready. Returns how many are left in the epoch, if a stream now shows that."""
        if self.taken == len(self.chunk.data):
            self._fetch(plan)
        chunk = self.chunk
        if self.taken in chunk.skips:
            self.skips.admit(chunk.skips[self.taken])
            self.cursor.skipped += len(chunk.skips.pop(self.taken))
        self.ready = min([len(chunk.data), *chunk.skips])
        if not chunk.ends_epoch:
            return None
        self.cursor.end_after(plan, len(chunk.data) - self.taken)
        return len(chunk.data) - self.taken

    def _hold(self, chunk: Chunk) -> None:
        # The cursor stands at `chunk.data[taken]`. Steps before `ready` need nothing more from us.
        self.chunk, self.taken, self.ready = chunk, 0, 0

    def _fetch(self, plan: Plan) -> None:
        assert self.feed is not None
        self.require_open()
        # Let go of the old steps first, so that their memory can take the ones that we ask for next.
        self._hold(Chunk())
        began = time.monotonic()
        self.first_fetch = self.first_fetch or began
        try:
            if plan.lanes:
                self.book.forget_before(plan, self.cursor.position)
            self._hold(self.feed.read(plan, self.cursor.position))
        except BaseException as error:
            if not isinstance(error, FeedlineError):
                self.feed.recover()
            raise
        finally:
            self.wait_seconds += time.monotonic() - began


class Loop(Iterator[Any]):
    """One pass. Not a generator, so that `next` after an error tries again, and never looks like the end."""

    __slots__ = ("_handover", "_left", "_owner", "_plan", "_token")

    def __init__(self, handover: Handover, plan: Plan, owner: object) -> None:
        self._handover = handover
        self._plan = plan
        self._owner = owner  # the loader, which closes its feed when it is collected
        self._token = object()
        self._left: int | None = None  # the loop begins at its first `next`

    def __next__(self) -> Any:
        hand = self._handover
        if not self._left or hand.loop is not self._token or hand.taken == hand.ready:
            self._prepare()
        assert self._left
        self._left -= 1
        hand.cursor.advance(self._plan)
        hand.taken += 1
        return hand.chunk.data[hand.taken - 1]

    def _prepare(self) -> None:
        """Have the next step in hand."""
        hand = self._handover
        if self._left is None:
            self._left = hand.begin_loop(self._plan, self._token)
        if self._left and hand.loop is not self._token:
            hand.require_open()
            raise FeedlineError(
                "this loop cannot go on: another loop has begun on its loader, or seek, set_epoch or "
                "load_state_dict has moved it; begin a new loop"
            )
        if self._left and hand.taken == hand.ready and (left := hand.prepare(self._plan)) is not None:
            self._left = left
        if not self._left:
            raise StopIteration


class StepLoop(Loop):
    __slots__ = ()

    def __next__(self) -> Step:
        self._prepare()
        hand, plan = self._handover, self._plan
        position = hand.cursor.position
        valid = hand.chunk.valid.get(hand.taken)
        if valid is None:
            valid = np.ones(plan.rows_in_step(position.row), np.bool_)
        return Step(super().__next__(), valid, position.epoch, plan.step_index(position))
