"""Where a Loader gets its steps, and the feed that computes them in the trainer's own process."""

from collections.abc import Iterator
from typing import Any, Protocol

from feedline.pipeline.builder import Pipeline
from feedline.pipeline.executor import Block, Executor
from feedline.pipeline.nest import detach
from feedline.pipeline.plan import Outline, Plan, Position
from feedline.wire.layout import Chunk


class Feed(Protocol):
    def outline(self) -> Outline: ...

    def read(self, plan: Plan, position: Position) -> Chunk:
        """One or more steps from `position` on. Cheapest when that is where the last call ended."""

    def stats(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class InProcessFeed:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._blocks: Iterator[Block] = iter(())
        self._expected: Position | None = None

    def outline(self) -> Outline:
        return self._pipeline.outline()

    def read(self, plan: Plan, position: Position) -> Chunk:
        # Forgotten until this call succeeds, since an exception ends the generator.
        expected, self._expected = self._expected, None
        block = next(self._blocks, None) if position == expected else None
        if block is None:
            self._blocks = Executor(self._pipeline, plan).run(position, plan.steps_from(position.row))
            block = next(self._blocks)
        chunk = Chunk()
        chunk.append(detach(block.data), block.valid, block.stacked)
        self._expected = plan.after(position, block.steps)
        return chunk

    def stats(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self._blocks = iter(())
