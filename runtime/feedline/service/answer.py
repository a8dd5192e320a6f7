"""Computes what one request asks for, a frame at a time."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from feedline.errors import FeedlineError, ProtocolError
from feedline.pipeline.arguments import MAX_COUNT
from feedline.pipeline.builder import Pipeline
from feedline.pipeline.executor import BLOCK_BYTES, Executor, stage_failure
from feedline.pipeline.plan import Plan, Position, Reading
from feedline.wire import data_pb2 as data
from feedline.wire.buffers import BufferPool
from feedline.wire.frames import FROM_WORKER
from feedline.wire.layout import FlatBlock
from feedline.wire.messages import encode_error
from feedline.wire.packer import Packer
from feedline.wire.rendezvous import RendezvousKey
from feedline.wire.slots import Slot, SlotWriter

MAX_STEPS_PER_REQUEST = 1 << 15

# Cheap steps share a frame, but none waits longer than this for company.
_FRAME_SECONDS = 0.05


@dataclass(frozen=True)
class Outgoing:
    header: data.WorkerFrame
    payload: Sequence[memoryview] = ()
    fd: int | None = None
    steps: int = 0
    nbytes: int = 0


class Answer:
    def __init__(
        self, request: data.Request, pipeline: Pipeline, buffers: BufferPool, slots: SlotWriter | None
    ) -> None:
        self._request = request
        self._key = RendezvousKey.parse(request.key)
        self._start = Position(self._key.frame, self._key.iteration)
        self._pipeline = pipeline
        self._buffers = buffers
        self._slots = slots
        self._sent_steps = self._sent_bytes = 0
        self._packer: Packer | None = None
        self._slot: Slot | None = None

    def turns(self) -> Iterator[list[Outgoing]]:
        """The frames to send. Between two items, other readers' code may run."""
        plan = self._plan()
        frames: list[Outgoing] = []
        try:
            due = time.monotonic() + _FRAME_SECONDS
            for block in Executor(self._pipeline, plan).run(self._start, self._request.steps):
                flat = FlatBlock(block)
                if self._packer and not self._packer.fits(flat):
                    frames.append(self._seal(plan, more_in_hand=True))
                packer = self._packer or self._begin_frame(flat)
                packer.add(flat)
                complete = self._sent_steps + packer.steps == self._request.steps
                if frames or complete or not packer.fits(flat) or time.monotonic() >= due:
                    frames.append(self._seal(plan))
                    if frames[-1].header.steps.last:
                        break
                    yield frames
                    frames, due = [], time.monotonic() + _FRAME_SECONDS
        except Exception as error:
            frames += self._fail(plan, error)
        yield frames

    def _plan(self) -> Plan:
        request, start = self._request, self._start
        if request.rank >= request.world_size:
            raise ProtocolError(f"there is no rank {request.rank} of {request.world_size}")
        plan = Plan(
            self._pipeline.outline(), Reading(request.seed, request.rank, request.world_size, request.repeat)
        )
        plan.require_even_tail(start.row)
        available = min(plan.steps_from(start.row), MAX_STEPS_PER_REQUEST)
        if start.epoch > MAX_COUNT or start.row >= plan.rows or not 0 < request.steps <= available:
            raise ProtocolError(f"there are no {request.steps} steps from {start}")
        return plan

    def _begin_frame(self, first: FlatBlock) -> Packer:
        if first.size > FROM_WORKER.payload:
            raise ValueError(f"a step of {first.size} bytes is past the limit of {FROM_WORKER.payload}")
        alone = self._sent_steps + first.steps == self._request.steps
        capacity = first.size if alone else max(first.size, BLOCK_BYTES)
        self._slot = self._slots.acquire(capacity) if self._slots and capacity else None
        if self._slot:
            self._packer = Packer(self._slot.memory[:capacity], borrow=False)
        else:
            self._packer = Packer(self._buffers.acquire(capacity), borrow=self._pipeline.pure)
        return self._packer

    def _seal(self, plan: Plan, more_in_hand: bool = False) -> Outgoing:
        packer, slot = self._packer, self._slot
        assert packer is not None
        self._packer = None
        message = data.Steps(key=self._next_key(plan), layout=packer.layout())
        nbytes = packer.size + len(message.layout)
        self._sent_steps += packer.steps
        self._sent_bytes += nbytes
        enough = not more_in_hand and self._sent_bytes >= self._request.byte_limit > 0
        message.last = enough or self._sent_steps == self._request.steps
        if slot is None:
            return Outgoing(data.WorkerFrame(steps=message), packer.parts(), None, packer.steps, nbytes)
        message.slot.id, message.slot.size = slot.id, packer.size
        return Outgoing(data.WorkerFrame(steps=message), (), slot.fd, packer.steps, nbytes)

    def _fail(self, plan: Plan, error: Exception) -> list[Outgoing]:
        """The steps before the failure go first, so that the error arrives at its own step."""
        frames = []
        if self._packer and self._packer.steps:
            frames.append(self._seal(plan, more_in_hand=True))
        elif self._packer and self._slot and self._slots:
            self._slots.discard(self._slot)
        known = error if isinstance(error, FeedlineError) else stage_failure(error, "send")
        failure = data.Failure(key=self._next_key(plan), error=encode_error(known))
        return [*frames, Outgoing(data.WorkerFrame(failure=failure))]

    def _next_key(self, plan: Plan) -> str:
        epoch, row = plan.after(self._start, self._sent_steps)
        return str(self._key._replace(frame=epoch, iteration=row))
