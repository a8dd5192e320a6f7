"""A run of an indexed pipeline's steps."""

import functools
from collections.abc import Callable

from feedline.pipeline.block import BLOCK_BYTES, Block
from feedline.pipeline.observer import COPY, ORDER
from feedline.pipeline.plan import Position
from feedline.pipeline.rows import Rows, locate_rows
from feedline.pipeline.run import Run, T
from feedline.pipeline.skipping import Skip
from feedline.pipeline.step import StepFunction

_ROWS_LOCATED_AT_ONCE = 1 << 15
_EPOCHS_LOCATED_AT_ONCE = 8


class IndexedRun(Run):
    _located: Rows | None = None
    _located_range = range(0)

    def advance(self, copy: Callable[[Block], T]) -> T:
        position = self.info.plan.after(self.info.start, self.done)
        stacked, meter = self._stackable(position), self._meter(position)
        rows, first = self._locate(position, stacked or 1)
        if meter:
            meter.spent(ORDER)
        skips: list[Skip] = []
        if stacked:
            block = Block(self._function.stack(rows.records[first : first + stacked]), stacked=stacked)
        else:
            step = rows.step(first, self.info.plan.rows_in_step(position.row))
            block = self._watch(functools.partial(self._function.compute, step, skips), meter)
        copied = copy(block)
        self._count(block, [(0, skip) for skip in skips])
        if meter:
            meter.passed(COPY, block.data)
            meter.finish(block.steps)
        return copied

    @functools.cached_property
    def _function(self) -> StepFunction:
        return StepFunction(self._pipeline, self.info.plan, shortcuts=not self._debugger)

    def _stackable(self, position: Position) -> int:
        """How many of the next steps can be gathered at once, with no code to run for each."""
        step_bytes, plan = self._function.stacked_step_bytes, self.info.plan
        if step_bytes is None:
            return 0
        whole = self.steps if plan.reading.repeat else (plan.rows - position.row) // plan.batch
        return min(
            whole, self.steps - self.done, max(1, BLOCK_BYTES // max(1, step_bytes)), self._lookahead()
        )

    def _locate(self, position: Position, steps: int) -> tuple[Rows, int]:
        """Rows that cover the next `steps` steps, and the index of the first of those."""
        done = self.done
        if self._located is None or done + steps > self._located_range.stop:
            count = min(self._lookahead(), self.steps - done)
            self._located = locate_rows(self._pipeline.order, self.info.plan, position, count)
            self._located_range = range(done, done + count)
        return self._located, done - self._located_range.start

    def _lookahead(self) -> int:
        # Each epoch has keys of its own, so looking far ahead in a tiny dataset would delay the first step.
        plan = self.info.plan
        epochs_worth = _EPOCHS_LOCATED_AT_ONCE * plan.rows // plan.batch
        return max(1, min(_ROWS_LOCATED_AT_ONCE // plan.rank_rows, epochs_worth))
