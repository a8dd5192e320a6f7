"""Finds connections that have died in silence, as behind a proxy that still acknowledges every byte.

Silence alone proves nothing: a frozen worker is silent, and so is a step that holds the GIL, and to hang up
on that step would keep it from ever ending. So the same process is greeted on a second connection. If it
answers there, and still not on the first, the first is dead.
"""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable

from feedline.client.link import Caller, Link
from feedline.errors import FeedlineError
from feedline.wire import data_pb2 as data
from feedline.wire.buffers import BufferPool
from feedline.wire.delivery import Delivery
from feedline.wire.rendezvous import RendezvousKey

log = logging.getLogger("feedline")

SILENCE_SECONDS = 3.0
"""A worker that owes an answer gives a sign of life each second."""

_TICK_SECONDS = 0.5
# For what the process sent just before its welcome, or sends just after.
_GRACE_SECONDS = 1.5
_LONGEST_GREETING_SECONDS = 60.0


class _Probe:
    """The second connection. It asks for nothing."""

    def __init__(self, suspect: Link, caller: Caller, now: float) -> None:
        self.began = self._dialled = now
        self.welcomed: float | None = None
        self._patience = SILENCE_SECONDS
        self._link = Link(suspect.endpoint, caller, BufferPool(spare=0), self)
        self._link.start()

    def redial_if_due(self, now: float) -> None:
        """It may have fallen into the same hole."""
        if now - self._dialled > self._patience:
            self._dialled, self._patience = now, min(2 * self._patience, _LONGEST_GREETING_SECONDS)
            self._link.hang_up()

    def end(self) -> None:
        self._link.retire()
        self._link.hang_up()

    def on_open(self, link: Link, welcome: data.Welcome) -> None:
        self.welcomed = time.monotonic()
        self.end()

    def on_steps(self, link: Link, key: RendezvousKey, delivery: Delivery, last: bool) -> None: ...
    def on_failure(self, link: Link, key: RendezvousKey, error: FeedlineError) -> None: ...
    def on_started(self, link: Link, key: RendezvousKey) -> None: ...
    def on_go_away(self, link: Link) -> None: ...
    def on_close(self, link: Link, error: Exception) -> None: ...


class Watchdog(threading.Thread):
    def __init__(self, caller: Caller, awaited_links: Callable[[], list[Link]]) -> None:
        """`awaited_links` gives those that owe a welcome or an answer."""
        super().__init__(name="feedline-watchdog", daemon=True)
        self._caller = dataclasses.replace(caller, shared_memory=False)
        self._awaited_links = awaited_links
        self._probes: dict[Link, _Probe] = {}
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        while not self._stopping.wait(_TICK_SECONDS):
            self._inspect(time.monotonic())
        for probe in self._probes.values():
            probe.end()

    def _inspect(self, now: float) -> None:
        silences = {link: link.silence() for link in self._awaited_links()}
        for link, probe in list(self._probes.items()):
            if silences.get(link, 0.0) <= now - probe.began:
                self._probes.pop(link).end()
        for link, silence in silences.items():
            if link in self._probes:
                self._judge(link, self._probes[link], now)
            elif silence > SILENCE_SECONDS:
                self._probes[link] = _Probe(link, self._caller, now)

    def _judge(self, link: Link, probe: _Probe, now: float) -> None:
        if probe.welcomed is None:
            probe.redial_if_due(now)
        elif now - probe.welcomed >= _GRACE_SECONDS:
            log.info("Feedline's connection to %s has died in silence; dialling again", link.endpoint.address)
            link.hang_up()
