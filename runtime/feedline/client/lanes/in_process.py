"""The feed that runs a stream's lanes in the trainer's own process."""

import logging
import math
from collections import deque
from dataclasses import replace

from feedline.client.feed import LocalFeed, detached
from feedline.client.lanes.book import Book
from feedline.client.lanes.loom import PROBED_STEPS, Loom
from feedline.client.peers import MAX_RUN_STEPS
from feedline.errors import FeedlineError
from feedline.pipeline.block import Block
from feedline.pipeline.executor import Executor
from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.streams.lane_run import LaneStart, OpenLanes
from feedline.wire.buffers import BufferPool
from feedline.wire.delivery import Chunk

log = logging.getLogger("feedline")


class InProcessLanes(LocalFeed):
    def __init__(self, executor: Executor, book: Book) -> None:
        super().__init__(executor)
        self._book = book
        self._lanes = OpenLanes()
        self._buffers = BufferPool(spare=32)
        self._loom: Loom | None = None
        self._woven: deque[Chunk | FeedlineError] = deque()
        self._expected: Position | None = None
        self._warned = False

    def read(self, plan: Plan, position: Position) -> Chunk:
        if self._loom is None or position != self._expected:
            self._loom = Loom(plan, self._book, position)
            self._woven.clear()
        # Forgotten until this call succeeds, so that a call after an error starts afresh.
        loom, self._expected = self._loom, None
        while not self._woven:
            cut = loom.cut(MAX_RUN_STEPS)
            if cut is None:
                with self._executor.computing():
                    self._compute(loom)
            else:
                self._woven += [cut] if isinstance(cut, FeedlineError) else cut.weave(self._buffers.array)
        answer = self._woven.popleft()
        if isinstance(answer, FeedlineError):
            raise answer
        self._expected = None if answer.ends_epoch else plan.after(position, len(answer.data))
        return answer

    def recover(self) -> None:
        self._loom, self._lanes = None, OpenLanes()
        self._buffers.clear()

    def _compute(self, loom: Loom) -> None:
        if lacking := loom.lacking():
            for lane in lacking:
                if not self._run(loom, lane, loom.strands[lane].received, MAX_RUN_STEPS):
                    break
            return
        if not self._warned:
            self._warned = True
            log.warning(
                "to end the epoch with the other ranks, Feedline runs their lanes here too, which is slow; "
                "with a service, they would tell us"
            )
        for lane in loom.unknown_lanes():
            if not self._run(loom, lane, loom.step + PROBED_STEPS, 0):
                break

    def _run(self, loom: Loom, lane: int, step: int, steps: int) -> bool:
        """One block, which may hold many steps. Returns whether it went well."""
        plan = loom.plan
        start = LaneStart(lane, self._book.cursor(loom.epoch, lane, step * plan.lane_rows))
        position = Position(loom.epoch, step * plan.batch)
        run = self._executor.run(plan, position, steps, self._step_ids.take(), lane=(self._lanes, start))
        try:
            run.catch_up(math.inf)
            blocks = [run.advance(_owned)] if steps else []
        except FeedlineError as error:
            loom.fail(lane, error)
            return False
        loom.add(lane, blocks, run.take_news(), 0)
        return True


def _owned(block: Block) -> Block:
    # A reader's columns never change, and joining them is a copy.
    return block if block.stacked else replace(block, data=detached(block))
