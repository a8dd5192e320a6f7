"""A queue of keys that need reconciling."""

import asyncio
import random
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    """Holds a key once however often it is added, and never hands it to two workers at a time.

    A key that is added while it is being worked on comes round again afterwards, so no change is missed.
    """

    def __init__(self, *, first_backoff: float = 0.25, max_backoff: float = 60.0) -> None:
        self._first_backoff = first_backoff
        self._max_backoff = max_backoff
        self._ready: asyncio.Queue[K] = asyncio.Queue()
        self._wanted: set[K] = set()
        self._taken: set[K] = set()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._backoffs: dict[K, float] = {}

    def add(self, key: K) -> None:
        self._cancel_timer(key)
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._taken:
                self._ready.put_nowait(key)

    def retry(self, key: K) -> float:
        """Adds the key after a delay that doubles each time until `forget`. Returns the delay."""
        backoff = self._backoffs.get(key, self._first_backoff)
        self._backoffs[key] = min(2 * backoff, self._max_backoff)
        delay = backoff * random.uniform(0.75, 1.0)
        self.add_after(key, delay)
        return delay

    def add_after(self, key: K, delay: float) -> None:
        """Adds the key after `delay` seconds, unless it is due sooner."""
        loop = asyncio.get_running_loop()
        if key not in self._timers or self._timers[key].when() > loop.time() + delay:
            self._cancel_timer(key)
            self._timers[key] = loop.call_later(delay, self.add, key)

    def forget(self, key: K) -> None:
        """Ends the key's back-off."""
        self._cancel_timer(key)
        self._backoffs.pop(key, None)

    @asynccontextmanager
    async def take(self) -> AsyncIterator[K]:
        """Waits for a key, which is the caller's alone within the block."""
        key = await self._ready.get()
        self._wanted.remove(key)
        self._taken.add(key)
        try:
            yield key
        finally:
            self._taken.remove(key)
            if key in self._wanted:
                self._ready.put_nowait(key)

    def _cancel_timer(self, key: K) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
