"""The feed whose steps are on the accelerator by the time that the trainer asks for them."""

import threading
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from feedline.client.errand import Errand
from feedline.client.feed import Feed, FeedWrapper
from feedline.client.remote import RemoteFeed
from feedline.client.sharding import misfit
from feedline.devices.device import Device
from feedline.devices.executor import OrderedExecutor
from feedline.devices.nests import arrived, start_moving
from feedline.errors import DeviceError, FeedlineError
from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.skipping import Skip
from feedline.wire.delivery import Chunk

STEPS_AHEAD = 2


class _Moving(NamedTuple):
    """A step's data and marks on their way, or the error that stands in their place."""

    position: Position
    outcome: tuple[Any, Any] | FeedlineError | None  # None where a stream's epoch has no step left
    skips: list[Skip] | None = None
    ends_epoch: bool = False


class DeviceFeed(FeedWrapper):
    """Wraps a feed. It starts the copies of the next steps as soon as they have come and there is room."""

    def __init__(self, feed: Feed, device: Device, remote: RemoteFeed | None) -> None:
        """`remote` is `feed`, or what that draws on."""
        super().__init__(feed)
        self._device = device
        self._sink = remote.waits.copies.append if remote else None
        # An in-process pipeline's code may run only inside next().
        self._errand: Errand | None = None
        if remote:
            self._errand = Errand("place", self._move_ahead)
            remote.on_arrival = self._errand.kick

        self._lock = threading.Lock()
        self._executor = OrderedExecutor()
        self._plan: Plan
        self._moving: deque[_Moving] = deque()
        # The steps after those, still on the host.
        self._chunk, self._taken = Chunk(), 0
        self._next: Position | None = None

    def read(self, plan: Plan, position: Position) -> Chunk:
        with self._lock:
            self._plan = plan
            if position != (self._moving[0].position if self._moving else self._next):
                self._forget(position)
            if not self._moving:
                self._start_next(wait=True)
            step = self._moving.popleft()
        chunk = Chunk(skips={0: step.skips} if step.skips else {}, ends_epoch=step.ends_epoch)
        if step.outcome is not None:
            chunk.append(*self._arrived(step, plan), stacked=0)
        if self._errand:
            self._errand.kick()
        else:
            self._move_ahead()
        return chunk

    def recover(self) -> None:
        with self._lock:
            self._forget(None)
            self._feed.recover()

    def stats(self) -> dict[str, Any]:
        return {**self._feed.stats(), "device": repr(self._device), "steps_ahead": len(self._moving)}

    def close(self) -> None:
        if self._errand:
            self._errand.stop()
        self._feed.close()
        # The garbage collector may call this on a thread that holds the lock.
        if self._lock.acquire(blocking=False):
            self._moving.clear()
            self._chunk, self._taken, self._next = Chunk(), 0, None
            self._lock.release()

    def _move_ahead(self) -> None:
        with self._lock:
            while len(self._moving) < STEPS_AHEAD and self._next and self._start_next(wait=False):
                pass

    def _forget(self, position: Position | None) -> None:
        self._executor.abort(FeedlineError("the loader has moved on"))
        # A new one, so that a stale copy that fails cannot abort the new ones behind it.
        self._executor = OrderedExecutor()
        self._moving.clear()
        self._chunk, self._taken, self._next = Chunk(), 0, position

    def _start_next(self, wait: bool) -> bool:
        plan, position = self._plan, self._next
        assert position is not None
        if self._taken == len(self._chunk.data):
            self._chunk, self._taken = Chunk(), 0
            try:
                chunk = self._feed.read(plan, position) if wait else self._feed.poll(plan, position)
            except FeedlineError as error:
                # It belongs to that step, and the ones before it are good.
                self._moving.append(_Moving(position, error))
                self._next = None
                return True
            if chunk is None:
                return False
            self._chunk = chunk
        skips = self._chunk.skips.get(self._taken)
        if not self._chunk.data:
            self._moving.append(_Moving(position, None, skips, ends_epoch=True))
            self._next = None
            return True
        data, valid = self._chunk.data[self._taken], self._chunk.valid.get(self._taken)
        # From here only the copy holds the step, so its slot is free as soon as that ends.
        self._chunk.data[self._taken] = None
        self._taken += 1
        if valid is None:
            valid = np.ones(plan.rows_in_step(position.row), np.bool_)
        refusal = misfit(self._device, data, len(valid))
        outcome = refusal or start_moving((data, valid), self._device, self._executor, sink=self._sink)
        ends_epoch = self._chunk.ends_epoch and self._taken == len(self._chunk.data)
        self._moving.append(_Moving(position, outcome, skips, ends_epoch))
        self._next = Position(position.epoch + 1, 0) if ends_epoch else plan.after(position, 1)
        return True

    def _arrived(self, step: _Moving, plan: Plan) -> tuple[Any, Any]:
        if isinstance(step.outcome, FeedlineError):
            raise step.outcome
        try:
            data, valid = arrived(step.outcome)
        except Exception as error:
            where = f"step {plan.step_index(step.position)} of epoch {step.position.epoch}"
            raise DeviceError(f"cannot put {where} on {self._device}: {error}") from error
        return data, valid
