"""Where a Loader gets its steps, and the feed that computes an indexed pipeline's in process."""

import time
from abc import ABC, abstractmethod
from typing import Any

from feedline.client.peers import MAX_RUN_STEPS, RUN_SECONDS
from feedline.pipeline.block import Block
from feedline.pipeline.executor import Executor, Tickets
from feedline.pipeline.failures import stage_failure
from feedline.pipeline.nest import detach
from feedline.pipeline.observer import COPY
from feedline.pipeline.plan import Outline, Plan, Position
from feedline.pipeline.run import Run
from feedline.wire.delivery import Chunk, Delivery


class Feed(ABC):
    @abstractmethod
    def outline(self) -> Outline: ...

    @abstractmethod
    def read(self, plan: Plan, position: Position) -> Chunk:
        """Steps from `position` on: at least one, unless a stream's epoch ends there.

        It is cheapest when that is where the last call ended.
        """

    def poll(self, plan: Plan, position: Position) -> Chunk | None:
        """Like `read`, but None if that would wait for another process."""
        return self.read(plan, position)

    def refresh(self) -> None:  # noqa: B027 - only a service has anything to tell
        """Bring what is known of other ranks' lanes up to date, if that can be done quickly."""

    @abstractmethod
    def recover(self) -> None:
        """A call was interrupted at an unknown point."""

    @abstractmethod
    def stats(self) -> dict[str, Any]: ...

    @abstractmethod
    def close(self) -> None: ...


class FeedWrapper(Feed):
    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def outline(self) -> Outline:
        return self._feed.outline()

    def refresh(self) -> None:
        self._feed.refresh()

    def stats(self) -> dict[str, Any]:
        return self._feed.stats()

    def close(self) -> None:
        self._feed.close()


class LocalFeed(Feed):
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._step_ids = Tickets(1)

    def outline(self) -> Outline:
        return self._executor.outline

    def stats(self) -> dict[str, Any]:
        return {"stages": self._executor.model.totals().table()}

    def close(self) -> None:
        self.recover()


class InProcessFeed(LocalFeed):
    _run: Run | None = None
    _run_seconds = 0.0
    _expected: Position | None = None

    def read(self, plan: Plan, position: Position) -> Chunk:
        run = self._run
        if run is None or position != self._expected or run.done == run.steps:
            steps = min(self._next_run_length(), plan.steps_from(position.row))
            run = self._executor.run(plan, position, steps, self._step_ids.take())
            self._run_seconds = 0.0
        # Forgotten until this call succeeds, so that a call after an error starts afresh.
        self._run, began = None, time.monotonic()
        with self._executor.computing():
            block = run.advance(lambda block: Block(detached(block), block.valid, block.stacked))
        self._run_seconds += time.monotonic() - began
        self._run, self._expected = run, plan.after(position, block.steps)
        return Delivery([block], run.take_news()).chunk()

    def recover(self) -> None:
        self._run = None

    def _next_run_length(self) -> int:
        """About as long as a worker's runs, so that the cost model samples alike."""
        if self._run is None:
            return 1
        return max(1, min(MAX_RUN_STEPS, int(RUN_SECONDS * self._run.done / max(self._run_seconds, 1e-9))))


def detached(block: Block) -> Any:
    try:
        return detach(block.data)
    except Exception as error:  # a GPU reports its failures when its results are fetched
        raise stage_failure(error, COPY) from error
