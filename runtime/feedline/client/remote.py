"""The feed that reads from a service: the threads and the lock around the scheduler."""

import logging
import math
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from feedline.client.cursor import Cursor
from feedline.client.errand import Errand
from feedline.client.link import Caller, Endpoint, Link
from feedline.client.membership import Membership
from feedline.client.ranks import Place
from feedline.client.scheduler import Scheduler
from feedline.client.subset import choose_endpoints
from feedline.client.waits import Waits, waits_trace
from feedline.devices.names import host_device
from feedline.errors import (
    ConfigError,
    DeviceError,
    FeedlineError,
    PipelineChangedError,
    PipelineError,
    ProtocolError,
    ServiceTimeoutError,
)
from feedline.pipeline.fingerprint import differences
from feedline.pipeline.plan import Outline, Plan, Position
from feedline.profiler.profiler_pb2 import XSpace
from feedline.wire import control_pb2 as control
from feedline.wire import data_pb2 as data
from feedline.wire.address import Address
from feedline.wire.buffers import BufferPool
from feedline.wire.credentials import credentials_for
from feedline.wire.layout import Chunk
from feedline.wire.messages import decode_outline, reader_label
from feedline.wire.refusals import HandshakeError, RefusalLog
from feedline.wire.rendezvous import RendezvousKey

log = logging.getLogger("feedline")

_TICK_SECONDS = 0.1
_FIRST_NOTICE_SECONDS = 2.0
_NOTICE_SECONDS = 30.0
_CLOSE_SECONDS = 1.0

T = TypeVar("T")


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


class RemoteFeed:
    def __init__(self, options: RemoteOptions, place: Place, cursor: Cursor) -> None:
        """The `cursor` is only read, for the dispatcher's status."""
        self._cursor = cursor
        self._options = options
        reader_id = secrets.token_hex(6)
        device = host_device("worker", place.rank)
        credentials = credentials_for(options.tls_dir)
        self._caller = Caller(
            reader_id,
            options.pipeline,
            options.params,
            device,
            options.shared_memory,
            credentials,
            options.service.host,
        )
        self._report = control.Reader(
            id=reader_id,
            job=options.job,
            pipeline=options.pipeline,
            rank=place.rank,
            world_size=place.world_size,
        )
        self._buffers = BufferPool(spare=8)
        self._membership = Membership(options.service, credentials, self)
        self._refusals = RefusalLog()

        # Guards everything below.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._received_bytes = 0
        self._scheduler = Scheduler[Link](options.prefetch_bytes)
        self._links: dict[Endpoint, Link] = {}
        self._open: set[Link] = set()
        self._refused_workers: set[str] = set()
        self._outline: Outline | None = None
        self._code_versions: set[str] = set()
        self._plan: Plan | None = None
        self._expected: Position | None = None
        self._fatal: FeedlineError | None = None
        self._obstacle = f"the dispatcher at {options.service}"
        self.waits = Waits(reader_label(options.pipeline, reader_id))
        self.on_arrival: Callable[[], None] = lambda: None
        """Called under the lock when steps come."""
        self._refill = Errand("refill", self._dispatch_locked)
        self._membership.start()

    # --- The trainer's thread

    def outline(self) -> Outline:
        with self._lock:
            return self._wait(lambda: self._outline)

    def read(self, plan: Plan, position: Position) -> Chunk:
        with self._lock:
            return self._take(plan, position) or self._hand_over(
                self._wait(self._scheduler.take), plan, position
            )

    def poll(self, plan: Plan, position: Position) -> Chunk | None:
        with self._lock:
            return self._take(plan, position)

    def _take(self, plan: Plan, position: Position) -> Chunk | None:
        if position != self._expected:
            self._plan, self._expected = plan, None
            self._scheduler.restart(plan, position)
            self._expected = position
            self._dispatch()
        answer = self._fatal or self._scheduler.take()
        return self._hand_over(answer, plan, position) if answer else None

    def _hand_over(self, answer: Chunk | FeedlineError, plan: Plan, position: Position) -> Chunk:
        # Forgotten unless we get through, so that a call after an error starts afresh.
        self._expected = None
        if isinstance(answer, FeedlineError):
            raise answer
        self._received_bytes += answer.nbytes
        # Asking for more is most of the cost of a next(), and can wait while other steps are at hand.
        if self._scheduler.buffered_bytes:
            self._refill.kick()
        else:
            self._dispatch()
        self._expected = plan.after(position, len(answer.data))
        return answer

    def recover(self) -> None:
        """After Ctrl-C, which may have fallen between noting a request and sending it."""
        with self._lock:
            self._expected = None
            for link in self._open:
                link.hang_up()

    def stats(self) -> dict[str, Any]:
        with self._lock:
            return {
                "bytes": self._received_bytes,
                "buffered_bytes": self._scheduler.buffered_bytes,
                "workers": len({link.endpoint.worker_id for link in self._open}),
                "connections": dict(Counter(link.transport for link in self._open)),
                "retried_runs": self._scheduler.retried_runs,
                "late_answers": self._scheduler.late_answers,
            }

    def close(self) -> None:
        """Takes no lock, since the garbage collector may call it on any thread, one of ours too."""
        self._membership.stop()
        if not isinstance(threading.current_thread(), Link | Membership | Errand):
            self._membership.join(_CLOSE_SECONDS)

    def _wait(self, ready: Callable[[], T | None]) -> T:
        began, result = time.monotonic(), None
        deadline = began + (self._options.timeout or math.inf)
        next_notice = began + _FIRST_NOTICE_SECONDS
        try:
            while True:
                if self._fatal:
                    raise self._fatal.with_traceback(None)
                if (result := ready()) is not None:
                    return result
                self.waits.begin()
                now = time.monotonic()
                if now >= deadline:
                    raise ServiceTimeoutError(
                        f"gave up after {now - began:.1f} s of waiting for {self._awaited()}"
                    )
                # Slow steps are no news until they are very slow.
                if now >= next_notice and (not self._open or now - began >= _NOTICE_SECONDS):
                    log.warning("Feedline has waited %.0f s for %s", now - began, self._awaited())
                    next_notice = now + _NOTICE_SECONDS
                self._dispatch()
                held_up = self._scheduler.buffered_bytes > 0
                self._changed.wait(min(_TICK_SECONDS, deadline - now))
                self.waits.held_up_seconds += held_up * (time.monotonic() - now)
        finally:
            self.waits.end(
                self._plan, self._cursor.position, result.step_id if isinstance(result, Chunk) else 0
            )

    def _awaited(self) -> str:
        if not (self._open and self._plan):
            return self._obstacle
        position = self._cursor.position
        return (
            f"step {self._plan.step_index(position)} of epoch {position.epoch}: the connected "
            f"workers are slow or frozen (see `feedline status {self._options.service}`)"
        )

    def _dispatch_locked(self) -> None:
        with self._lock:
            self._dispatch()

    def _dispatch(self) -> None:
        if self._plan and not self._fatal:
            for link, request in self._scheduler.assign(time.monotonic()):
                link.ask(request, self._plan.reading)
        for link in self._scheduler.drained():
            link.hang_up()

    def _fail(self, error: FeedlineError) -> None:
        """Nothing more can be read, so hang up on everybody."""
        self._fatal = self._fatal or error
        self._membership.stop()
        self._changed.notify_all()

    # --- The membership's thread

    def report(self) -> control.Reader:
        with self._lock:
            report = control.Reader()
            report.CopyFrom(self._report)
            report.connections = len(self._open)
            report.parallelism = self._scheduler.parallelism
            report.epoch, report.row = self._cursor.position
            report.totals.steps, report.totals.wait_seconds = self._cursor.steps, self.waits.seconds
            report.totals.bytes = self._received_bytes
            report.totals.held_up_seconds = self.waits.held_up_seconds
            return report

    def trace(self, start_ns: int, end_ns: int) -> XSpace:
        with self._lock:
            waits, overflowed = self.waits.spans(start_ns, end_ns)
        report = self._report
        place = f"{report.job} rank {report.rank}".strip()
        return waits_trace(
            f"reader {reader_label(report.pipeline, report.id)}, {place}", waits, overflowed, start_ns
        )

    def on_listing(self, listing: control.Listing, settled: bool) -> None:
        name, service = self._options.pipeline, self._options.service
        wanted = choose_endpoints(listing.workers, self._report.id, service.host)
        with self._lock:
            if not wanted:
                self._obstacle = f"a worker that offers {name!r}: the dispatcher at {service} has none"
                if listing.pipelines and settled and self._outline is None:
                    offered = ", ".join(listing.pipelines)
                    self._fail(ConfigError(f"{service} has no pipeline named {name!r}; it offers: {offered}"))
            for endpoint in wanted:
                if endpoint not in self._links:
                    self._obstacle = f"the worker at {endpoint.address} to open {name!r}"
                    link = self._links[endpoint] = Link(endpoint, self._caller, self._buffers, self)
                    link.start()
            # A dispatcher that has just started does not know everybody yet.
            for endpoint in self._links.keys() - set(wanted) if settled else ():
                # An unlisted worker that still answers is better than none.
                if wanted or self._links[endpoint] not in self._open:
                    self._retire(self._links.pop(endpoint))
            self._dispatch()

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
            self._refill.stop()
            links = {*self._links.values(), *self._open}
        for link in links:
            link.retire()
            link.hang_up()
        deadline = time.monotonic() + _CLOSE_SECONDS / 2
        for link in links:
            link.join(max(0.0, deadline - time.monotonic()))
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
            self._outline = self._outline or outline
            self._require_same_pipeline(self._outline, outline, welcome.code_version, link.endpoint)
            self._open.add(link)
            self._scheduler.add(link, link.endpoint.worker_id, time.monotonic())
            self._dispatch()
            self._changed.notify_all()

    def _require_same_pipeline(self, ours: Outline, theirs: Outline, code: str, endpoint: Endpoint) -> None:
        subject = f"the pipeline {self._options.pipeline!r} on worker {endpoint.worker_id}"
        if changed := differences(ours.facts(), theirs.facts()):
            raise PipelineChangedError(f"{subject} is not the one that this reader began with: {changed}")
        if self._code_versions and code not in self._code_versions:
            news = f"{subject} has other code or args (version {code}) than this reader has been reading"
            if self._options.on_code_change == "fail":
                raise PipelineChangedError(news)
            log.warning("%s; the order of records is the same, but their bytes may differ", news)
        self._code_versions.add(code)

    def on_steps(self, link: Link, key: RendezvousKey, chunk: Chunk, last: bool) -> None:
        with self._lock:
            if self._scheduler.due(link) not in (None, (key.frame, key.iteration)):
                raise ProtocolError(f"the transfer {key} holds other steps than were asked for")
            self._scheduler.answer(link, key.step_id, chunk, last, time.monotonic())
            self.on_arrival()
            self._dispatch()
            self._changed.notify_all()

    def on_failure(self, link: Link, key: RendezvousKey, error: FeedlineError) -> None:
        with self._lock:
            self._scheduler.fail(link, key.step_id, error, time.monotonic())
            self._changed.notify_all()

    def on_started(self, link: Link, key: RendezvousKey) -> None:
        with self._lock:
            self._scheduler.started(link, key.step_id)

    def on_go_away(self, link: Link) -> None:
        with self._lock:
            self._scheduler.drain(link)
            self._dispatch()

    def on_close(self, link: Link, error: Exception) -> None:
        with self._lock:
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
            self._dispatch()
            self._changed.notify_all()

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
