"""The feed whose steps are on the accelerator by the time that the trainer asks for them."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from feedline.client.feed import Feed
from feedline.devices.copies import SpanSink
from feedline.devices.device import Device
from feedline.devices.executor import OrderedExecutor
from feedline.devices.jax_backend import JaxSharding
from feedline.devices.nests import arrived, start_moving
from feedline.errors import ConfigError, DeviceError, FeedlineError
from feedline.pipeline.plan import Outline, Plan, Position
from feedline.wire.layout import Chunk

STEPS_AHEAD = 2


class _Moving(NamedTuple):
    """A step's data and marks on their way, or the error that stands in their place."""

    position: Position
    outcome: tuple[Any, Any] | FeedlineError


class DeviceFeed:
    """Wraps a feed. It has no thread that reads: each call starts the copies of the steps that have come."""

    def __init__(self, feed: Feed, device: Device, sink: SpanSink | None) -> None:
        self._feed = feed
        self._device = device
        self._sink = sink
        self._executor = OrderedExecutor()
        self._moving: deque[_Moving] = deque()
        # The steps after those, still on the host.
        self._chunk, self._taken = Chunk(), 0
        self._next: Position | None = None

    def outline(self) -> Outline:
        return self._feed.outline()

    def read(self, plan: Plan, position: Position) -> Chunk:
        if position != (self._moving[0].position if self._moving else self._next):
            self._forget(position)
        try:
            if not self._moving:
                self._start_next(plan, wait=True)
            step = self._moving.popleft()
            data, valid = self._arrived(step, plan)
            while len(self._moving) < STEPS_AHEAD and self._next and self._start_next(plan, wait=False):
                pass
        except BaseException:
            self._forget(None)
            raise
        return Chunk([data], {0: valid})

    poll = read

    def stats(self) -> dict[str, Any]:
        return {**self._feed.stats(), "device": repr(self._device), "steps_ahead": len(self._moving)}

    def close(self) -> None:
        self._moving.clear()
        self._chunk, self._taken = Chunk(), 0
        self._feed.close()

    def _forget(self, position: Position | None) -> None:
        self._executor.abort(FeedlineError("the loader has moved on"))
        # A new one, so that a stale copy that fails cannot abort the new ones behind it.
        self._executor = OrderedExecutor()
        self._moving.clear()
        self._chunk, self._taken, self._next = Chunk(), 0, position

    def _start_next(self, plan: Plan, wait: bool) -> bool:
        position = self._next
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
        data, valid = self._chunk.data[self._taken], self._chunk.valid.get(self._taken)
        # From here only the copy holds the step, so its slot is free as soon as that ends.
        self._chunk.data[self._taken] = None
        self._taken += 1
        if valid is None:
            valid = np.ones(plan.rows_in_step(position.row), np.bool_)
        self._moving.append(
            _Moving(position, start_moving((data, valid), self._device, self._executor, self._sink))
        )
        self._next = plan.after(position, 1)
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


def require_fit(device: Device, plan: Plan) -> None:
    """Refuse at the start what a sharding could not take at some step."""
    if not isinstance(device, JaxSharding):
        return
    if plan.outline.batch_size is None:
        raise ConfigError("a sharding shares out the rows of a batch, so the pipeline needs .batch(size)")
    reading = plan.reading
    if device.spans_hosts and (reading.rank, reading.world_size) != (device.rank, device.world_size):
        raise ConfigError(
            f"the sharding makes this host rank {device.rank} of {device.world_size}, "
            f"and not {reading.rank} of {reading.world_size}; leave rank and world_size out"
        )
    shards = device.local_shards * reading.world_size
    if plan.batch % shards:
        raise ConfigError(
            f"the global batch size {plan.batch} is not a multiple of the {shards} shards of its rows"
        )
    if plan.outline.tail == "keep" and not reading.repeat and plan.rows % shards:
        raise ConfigError(
            f"the last batch has {plan.rows % plan.batch} rows, which {shards} shards cannot share; "
            'use tail="pad" or "drop"'
        )
