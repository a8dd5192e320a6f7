"""A reader's connections: to the dispatcher, and to the workers that it lists."""

import logging
import secrets
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from feedline.client.link import Caller, Endpoint, Link
from feedline.client.membership import Membership
from feedline.client.peers import Pool
from feedline.client.scheduler import Scheduler
from feedline.client.subset import choose_endpoints
from feedline.client.watchdog import Watchdog
from feedline.errors import (
    ConfigError,
    DeviceError,
    FeedlineError,
    PipelineChangedError,
    PipelineError,
    ProtocolError,
)
from feedline.pipeline.fingerprint import differences
from feedline.pipeline.plan import Outline
from feedline.profiler.profiler_pb2 import XSpace
from feedline.tpu import reader_device
from feedline.wire import control_pb2 as control
from feedline.wire import data_pb2 as data
from feedline.wire.address import Address
from feedline.wire.buffers import BufferPool
from feedline.wire.credentials import credentials_for
from feedline.wire.delivery import Delivery
from feedline.wire.frames import MAX_CONNECTIONS
from feedline.wire.messages import decode_outline
from feedline.wire.refusals import HandshakeError, RefusalLog
from feedline.wire.rendezvous import RendezvousKey

log = logging.getLogger("feedline")

CLOSE_SECONDS = 1.0


@dataclass(frozen=True)
class RemoteOptions:
    service: Address
    pipeline: str
    params: str
    job: str
    shared_memory: bool
    timeout: float | None
    prefetch_bytes: int
    on_code_change: Literal["warn", "fail"]
    tls_dir: str
    only_worker: str = ""
    """The id of the one worker to read from, if not all."""


class Crew(ABC):
    """Keeps the scheduler told of who can be asked. What is asked of them is for a subclass."""

    def __init__(self, options: RemoteOptions, rank: int) -> None:
        self._options = options
        credentials = credentials_for(options.tls_dir)
        self._caller = Caller(
            secrets.token_hex(6),
            options.pipeline,
            options.params,
            reader_device(rank),
            options.shared_memory,
            credentials,
            options.service.host,
            options.job,
        )
        self._buffers = BufferPool(spare=8)
        self._membership = Membership(options.service, credentials, self)
        self._watchdog = Watchdog(self._caller, self._awaited_links)
        self._refusals = RefusalLog()

        # Guards everything below, and what a subclass adds.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._scheduler: Pool[Link, Any] = Scheduler(options.prefetch_bytes)
        self._links: dict[Endpoint, Link] = {}
        self._open: set[Link] = set()
        self._refused_workers: set[str] = set()
        self._outline: Outline | None = None
        self._code_versions: list[str] = []
        self._fatal: FeedlineError | None = None
        self._obstacle = f"the dispatcher at {options.service}"

    @abstractmethod
    def report(self) -> control.Reader: ...

    @abstractmethod
    def trace(self, start_ns: int, end_ns: int) -> XSpace: ...

    @abstractmethod
    def on_steps(self, link: Link, key: RendezvousKey, delivery: Delivery, last: bool) -> None: ...

    @abstractmethod
    def _on_first_outline(self, outline: Outline) -> None:
        """It may replace the scheduler, which has no peer yet."""

    @abstractmethod
    def _react(self) -> None:
        """Called under the lock after each event."""

    def _start(self) -> None:
        self._watchdog.start()
        self._membership.start()

    def _awaited_links(self) -> list[Link]:
        with self._lock:
            greeting = [link for link in self._links.values() if link not in self._open]
            return greeting + [link for link in self._open if self._scheduler.due(link) is not None]

    def _fail(self, error: FeedlineError) -> None:
        """Nothing more can be read, so hang up on everybody."""
        self._fatal = self._fatal or error
        self._membership.stop()
        self._changed.notify_all()

    # --- The membership's thread

    def on_listing(self, listing: control.Listing, settled: bool) -> None:
        name, service = self._options.pipeline, self._options.service
        workers = [worker for worker in listing.workers if self._options.only_worker in ("", worker.id)]
        wanted = choose_endpoints(workers, self._caller.reader_id, service.host, listing.seat, name)
        with self._lock:
            if not wanted:
                self._obstacle = f"a worker that offers {name!r}: the dispatcher at {service} has none"
                if listing.pipelines and settled and self._outline is None:
                    offered = ", ".join(listing.pipelines)
                    self._fail(ConfigError(f"{service} has no pipeline named {name!r}; it offers: {offered}"))
            for endpoint in wanted:
                # Until the listing is settled no link is retired, and each listing may choose others.
                if endpoint not in self._links and (settled or len(self._links) < MAX_CONNECTIONS):
                    self._obstacle = f"the worker at {endpoint.address} to open {name!r}"
                    link = self._links[endpoint] = Link(endpoint, self._caller, self._buffers, self)
                    link.start()
            # A dispatcher that has just started does not know everybody yet.
            for endpoint in self._links.keys() - set(wanted) if settled else ():
                # An unlisted worker that still answers is better than none.
                if wanted or self._links[endpoint] not in self._open:
                    self._retire(self._links.pop(endpoint))
            self._react()

    def on_dispatcher_error(self, error: FeedlineError) -> None:
        with self._lock:
            self._obstacle = f"the dispatcher: {error}"
            if isinstance(error, ProtocolError | HandshakeError) and self._outline is None:
                self._fail(error)
            elif isinstance(error, HandshakeError):
                self._refusals.warn(f"Feedline has {error}")

    def on_stop(self) -> None:
        with self._lock:
            self._fail(FeedlineError("the loader is closed"))
            self._scheduler.abandon()
            links = {*self._links.values(), *self._open}
        self._watchdog.stop()
        for link in links:
            link.retire()
            link.hang_up()
        deadline = time.monotonic() + CLOSE_SECONDS / 2
        for thread in (*links, self._watchdog):
            thread.join(max(0.0, deadline - time.monotonic()))
        self._buffers.clear()

    def _retire(self, link: Link) -> None:
        link.retire()
        if link in self._open:
            self._scheduler.drain(link)
        else:
            link.hang_up()

    # --- The links' threads

    def on_open(self, link: Link, welcome: data.Welcome) -> None:
        outline = decode_outline(welcome.outline)
        with self._lock:
            if self._outline is None:
                self._outline = outline
                self._on_first_outline(outline)
            self._require_same_pipeline(self._outline, outline, welcome.code_version, link.endpoint)
            self._open.add(link)
            self._scheduler.add(link, link.endpoint.worker_id, time.monotonic(), link.endpoint.process)
            self._react()

    def _require_same_pipeline(self, ours: Outline, theirs: Outline, code: str, endpoint: Endpoint) -> None:
        subject = f"the pipeline {self._options.pipeline!r} on worker {endpoint.worker_id}"
        if changed := differences(ours.facts(), theirs.facts()):
            raise PipelineChangedError(f"{subject} is not the one that this reader began with: {changed}")
        if code in self._code_versions:
            return
        if self._code_versions:
            news = f"{subject} has other code or args (version {code}) than this reader has been reading"
            if self._options.on_code_change == "fail":
                raise PipelineChangedError(news)
            log.warning("%s; the order of records is the same, but their bytes may differ", news)
        self._code_versions.append(code)

    def on_failure(self, link: Link, key: RendezvousKey, error: FeedlineError) -> None:
        with self._lock:
            self._scheduler.fail(link, key.step_id, error, time.monotonic())
            self._react()

    def on_started(self, link: Link, key: RendezvousKey) -> None:
        with self._lock:
            self._scheduler.started(link, key.step_id)

    def on_go_away(self, link: Link) -> None:
        with self._lock:
            self._scheduler.drain(link)
            self._react()

    def on_close(self, link: Link, error: Exception) -> None:
        with self._lock:
            if link.blameless and link in self._open:
                self._scheduler.acquit(link)
            self._open.discard(link)
            self._scheduler.lose(link)
            # Once a worker has served this pipeline, another's refusal is that worker's problem.
            refused = (
                isinstance(error, ConfigError | DeviceError | PipelineError | ProtocolError)
                and self._outline is None
            )
            if isinstance(error, HandshakeError):
                self._on_refusal(link.endpoint, error)
            elif isinstance(error, FeedlineError) and (refused or isinstance(error, PipelineChangedError)):
                self._fail(error)
            elif not link.retired:
                self._obstacle = f"a worker: the one at {link.endpoint.address} failed ({error})"
                level = logging.DEBUG if isinstance(error, OSError) else logging.WARNING
                log.log(level, "Feedline lost the worker %s: %s", link.endpoint.worker_id, error)
            self._react()

    def _on_refusal(self, endpoint: Endpoint, reason: HandshakeError) -> None:
        """Fatal if no worker has ever served or is left to try. Later on, a renewal may be on its way."""
        error = HandshakeError(f"no connection with the worker at {endpoint.address}: {reason}")
        self._obstacle = f"a worker: {error}"
        if self._outline is None:
            self._refused_workers.add(endpoint.worker_id)
            if all(each.worker_id in self._refused_workers for each in self._links):
                self._fail(error)
                return
        self._refusals.warn(f"Feedline has {error}")
