"""The feed that reads from a service: the threads and the lock around a scheduler."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from feedline.client.crew import CLOSE_SECONDS, Crew, RemoteOptions
from feedline.client.cursor import Cursor
from feedline.client.errand import Errand
from feedline.client.feed import Feed
from feedline.client.lanes.book import Book
from feedline.client.lanes.exchange import Exchange, stream_key
from feedline.client.lanes.scheduler import LaneScheduler
from feedline.client.link import Link
from feedline.client.membership import Membership
from feedline.client.ranks import Place
from feedline.client.scheduler import Scheduler
from feedline.client.waits import Waits, waits_trace
from feedline.client.watchdog import Watchdog
from feedline.errors import FeedlineError, PipelineError, ProtocolError, ServiceTimeoutError
from feedline.pipeline.plan import Outline, Plan, Position
from feedline.profiler.profiler_pb2 import XSpace
from feedline.wire import control_pb2 as control
from feedline.wire.delivery import Chunk, Delivery
from feedline.wire.messages import reader_label
from feedline.wire.rendezvous import RendezvousKey
from feedline.wire.rpc import DispatcherClient

log = logging.getLogger("feedline")

_TICK_SECONDS = 0.1
_FIRST_NOTICE_SECONDS = 2.0
_NOTICE_SECONDS = 30.0

T = TypeVar("T")


class RemoteFeed(Crew, Feed):
    def __init__(self, options: RemoteOptions, place: Place, cursor: Cursor, book: Book) -> None:
        """The `cursor` is only read, to say where the trainer is."""
        super().__init__(options, place.rank)
        self._cursor, self._book = cursor, book
        self._report = control.Reader(
            id=self._caller.reader_id,
            job=options.job,
            pipeline=options.pipeline,
            rank=place.rank,
            world_size=place.world_size,
            device=self._caller.device,
        )
        self._received_bytes = 0
        self._plan: Plan | None = None
        self._expected: Position | None = None
        self.waits = Waits(reader_label(options.pipeline, self._caller.reader_id))
        self.on_arrival: Callable[[], None] = lambda: None
        """Called under the lock when steps come."""
        self._refill = Errand("refill", self._dispatch_locked)
        # For a stream.
        self._weaver: Errand | None = None
        self._exchange: Exchange | None = None
        self._warned_of_probing = False
        self._start()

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
            if plan.lanes and plan.reading.world_size > 1 and not (self._exchange or self._fatal):
                self._start_exchange(plan)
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
        self._expected = (
            Position(position.epoch + 1, 0) if answer.ends_epoch else plan.after(position, len(answer.data))
        )
        return answer

    def refresh(self) -> None:
        if self._exchange:
            self._exchange.refresh()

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
        if not isinstance(threading.current_thread(), Link | Membership | Errand | Exchange | Watchdog):
            self._membership.join(CLOSE_SECONDS)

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
        if self._weaver:
            self._tend_lanes(self._weaver)

    def _tend_lanes(self, weaver: Errand) -> None:
        assert isinstance(self._scheduler, LaneScheduler)
        if self._scheduler.may_cut:
            weaver.kick()
        if self._scheduler.probing and not self._warned_of_probing:
            self._warned_of_probing = True
            log.warning(
                "Feedline has no news of the other ranks' lanes, as they or the dispatcher are away; to end "
                "the epoch with them, it has the workers run those lanes for it, which is slower"
            )

    def _react(self) -> None:
        self._dispatch()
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
            report.totals.bytes, report.totals.skipped = self._received_bytes, self._cursor.skipped
            report.totals.held_up_seconds = self.waits.held_up_seconds
            return report

    def trace(self, start_ns: int, end_ns: int) -> XSpace:
        with self._lock:
            waits, overflowed = self.waits.spans(start_ns, end_ns)
        report = self._report
        place = f"{report.job} rank {report.rank}".strip()
        return waits_trace(
            f"reader {reader_label(report.pipeline, report.id)}, {place}, {report.device}",
            waits,
            overflowed,
            start_ns,
        )

    def on_stop(self) -> None:
        super().on_stop()
        for helper in (self._refill, self._weaver, self._exchange):
            if helper:
                helper.stop()
        if self._exchange:
            self._exchange.join(CLOSE_SECONDS / 2)

    # --- The links' threads

    def _on_first_outline(self, outline: Outline) -> None:
        if outline.lanes and not self._fatal:
            self._report.lanes = max(1, outline.lanes // self._report.world_size)
            self._scheduler = LaneScheduler(self._options.prefetch_bytes, self._book, self._report.lanes)
            self._weaver = Errand("weave", self._weave, urgent=True)

    def on_steps(self, link: Link, key: RendezvousKey, delivery: Delivery, last: bool) -> None:
        with self._lock:
            scheduler, now = self._scheduler, time.monotonic()
            if scheduler.due(link) not in (None, (key.frame, key.iteration)):
                raise ProtocolError(f"the transfer {key} holds other steps than were asked for")
            if isinstance(scheduler, Scheduler):
                scheduler.answer(link, key.step_id, delivery.chunk(), last, now)
                self.on_arrival()
                self._react()
            elif isinstance(scheduler, LaneScheduler):
                scheduler.answer(link, key.step_id, delivery, last, now)
                self._dispatch()

    # --- A stream's threads

    def _weave(self) -> None:
        """Joins the lanes' blocks ahead of the trainer, and outside the lock, since that copies them."""
        scheduler = self._scheduler
        assert isinstance(scheduler, LaneScheduler)
        while True:
            with self._lock:
                cut = scheduler.cut()
            if cut is None:
                return
            woven, cut.weft = cut.weft.weave(self._buffers.array) if cut.weft else [], None
            with self._lock:
                cut.outcomes += woven
                self.on_arrival()
                self._changed.notify_all()
            del cut, woven  # the trainer decides how long they live

    def _start_exchange(self, plan: Plan) -> None:
        options = self._options
        key = stream_key(plan, options.pipeline, options.params, self._code_versions[0])
        client = DispatcherClient(options.service, self._caller.credentials)
        self._exchange = Exchange(
            client, key, plan, self._book, self._cursor, self._is_starving, self._on_news
        )
        self._exchange.start()

    def _is_starving(self) -> bool:
        with self._lock:
            return isinstance(self._scheduler, LaneScheduler) and self._scheduler.starving

    def _on_news(self, contradiction: PipelineError | None) -> None:
        with self._lock:
            if contradiction:
                self._fail(contradiction)
            self._dispatch()
