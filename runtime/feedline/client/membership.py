"""A reader's heartbeats to the dispatcher, whose answers say who the workers are."""

import logging
import threading
from contextlib import suppress
from typing import Protocol

from feedline.errors import FeedlineError
from feedline.profiler.profiler_pb2 import XSpace
from feedline.wire import control_pb2 as control
from feedline.wire.address import Address
from feedline.wire.credentials import Credentials
from feedline.wire.retry import Backoff
from feedline.wire.rpc import HEARTBEAT_SECONDS, DispatcherClient, heartbeat_pause

log = logging.getLogger("feedline")

_CALL_SECONDS = 5.0
_FAREWELL_SECONDS = 0.5


class MembershipListener(Protocol):
    """Called on the membership's thread."""

    def report(self) -> control.Reader: ...
    def trace(self, start_ns: int, end_ns: int) -> XSpace: ...
    def on_listing(self, listing: control.Listing, settled: bool) -> None: ...
    def on_dispatcher_error(self, error: FeedlineError) -> None: ...
    def on_stop(self) -> None: ...


class Membership(threading.Thread):
    def __init__(self, dispatcher: Address, credentials: Credentials, listener: MembershipListener) -> None:
        super().__init__(name="feedline-membership", daemon=True)
        self._client = DispatcherClient(dispatcher, credentials)
        self._listener = listener
        self._stopping = threading.Event()
        self._listing = control.Listing()
        self._registered = False

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        backoff = Backoff(cap=HEARTBEAT_SECONDS)
        while not self._stopping.is_set():
            response = self._beat()
            # With nobody to read from, ask again sooner.
            if response and self._listing.workers:
                backoff.reset()
                pause = heartbeat_pause(response.pause_seconds)
            else:
                pause = backoff.next_delay()
            if response and response.HasField("capture"):
                pause = min(pause, self._contribute(response.capture))
            self._stopping.wait(pause)

        self._listener.on_stop()
        if self._registered:
            farewell = control.ReaderHeartbeatRequest(reader=self._listener.report(), leaving=True)
            with suppress(FeedlineError):
                self._client.reader_heartbeat(farewell, _FAREWELL_SECONDS)
        self._client.close()

    def _beat(self) -> control.ReaderHeartbeatResponse | None:
        request = control.ReaderHeartbeatRequest(
            reader=self._listener.report(), listing_version=self._listing.version, seat=self._listing.seat
        )
        try:
            response = self._client.reader_heartbeat(request, _CALL_SECONDS)
        except FeedlineError as error:
            if self._registered:
                log.info("%s; Feedline goes on with the workers that it knows", error)
            self._registered = False
            self._listener.on_dispatcher_error(error)
            return None
        self._registered = True
        if response.HasField("listing"):
            self._listing = response.listing
        self._listener.on_listing(self._listing, response.settled)
        return response

    def _contribute(self, capture: control.CaptureNotice) -> float:
        """Send our waits if the capture is over. Returns how soon to look again."""
        if capture.seconds_left > 0:
            return capture.seconds_left
        # The dispatcher names a reader whose part is missing.
        with suppress(FeedlineError):
            start_ns = capture.start_unix_ns - self._client.clock_offset_ns(_CALL_SECONDS)
            trace = self._listener.trace(start_ns, start_ns + capture.duration_ns)
            request = control.ReportTraceRequest(ticket=capture.ticket, xspace=trace.SerializeToString())
            self._client.report_trace(request, _CALL_SECONDS)
        return HEARTBEAT_SECONDS
