"""Where a Loader gets its steps, and the feed that computes them in the trainer's own process."""

import time
from typing import Any, Protocol

from feedline.client.scheduler import MAX_RUN_STEPS, RUN_SECONDS
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.costs import CostModel
from feedline.pipeline.executor import Block, Counter, Executor, Run
from feedline.pipeline.nest import detach
from feedline.pipeline.observer import COPY
from feedline.pipeline.plan import Outline, Plan, Position
from feedline.pipeline.step import stage_failure
from feedline.wire.layout import Chunk


class Feed(Protocol):
    def outline(self) -> Outline: ...

    def read(self, plan: Plan, position: Position) -> Chunk:
        """One or more steps from `position` on. Cheapest when that is where the last call ended."""

    def poll(self, plan: Plan, position: Position) -> Chunk | None:
        """Like `read`, but None if that would wait for another process."""

    def recover(self) -> None:
        """A call was interrupted at an unknown point."""

    def stats(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class InProcessFeed:
    def __init__(self, pipeline: Pipeline, model: CostModel | None = None) -> None:
        self._executor = Executor(pipeline, model)
        self._step_ids = Counter(1)
        self._run: Run | None = None
        self._run_seconds = 0.0
        self._expected: Position | None = None

    def outline(self) -> Outline:
        return self._executor.pipeline.outline()

    def read(self, plan: Plan, position: Position) -> Chunk:
        run = self._run
        if run is None or position != self._expected or run.done == run.steps:
            steps = min(self._next_run_length(), plan.steps_from(position.row))
            run = self._executor.run(plan, position, steps, self._step_ids.take())
            self._run_seconds = 0.0
        # Forgotten until this call succeeds, so that a call after an error starts afresh.
        self._run, began = None, time.monotonic()
        chunk = run.advance(_to_chunk)
        self._run_seconds += time.monotonic() - began
        self._run, self._expected = run, plan.after(position, len(chunk.data))
        return chunk

    poll = read

    def recover(self) -> None:
        self._run = None

    def stats(self) -> dict[str, Any]:
        return {"stages": self._executor.model.totals().table()}

    def close(self) -> None:
        self._run = None

    def _next_run_length(self) -> int:
        """About as long as a worker's runs, so that the cost model samples alike."""
        if self._run is None:
            return 1
        return max(1, min(MAX_RUN_STEPS, int(RUN_SECONDS * self._run.done / max(self._run_seconds, 1e-9))))


def _to_chunk(block: Block) -> Chunk:
    chunk = Chunk()
    try:
        chunk.append(detach(block.data), block.valid, block.stacked)
    except Exception as error:  # a GPU reports its failures when its results are fetched
        raise stage_failure(error, COPY) from error
    return chunk
