"""A reader's heartbeats to the dispatcher, whose answers say who the workers are."""

import logging
import threading
from contextlib import suppress
from typing import Protocol

from feedline.errors import FeedlineError
from feedline.wire import control_pb2 as control
from feedline.wire.address import Address
from feedline.wire.retry import Backoff
from feedline.wire.rpc import HEARTBEAT_SECONDS, DispatcherClient

log = logging.getLogger("feedline")

_CALL_SECONDS = 5.0
_FAREWELL_SECONDS = 0.5


class MembershipListener(Protocol):
    """Called on the membership's thread."""

    def report(self) -> control.Reader: ...
    def on_listing(self, listing: control.Listing, settled: bool) -> None: ...
    def on_dispatcher_error(self, error: FeedlineError) -> None: ...
    def on_stop(self) -> None: ...


class Membership(threading.Thread):
    def __init__(self, dispatcher: Address, listener: MembershipListener) -> None:
        super().__init__(name="feedline-membership", daemon=True)
        self._client = DispatcherClient(dispatcher)
        self._listener = listener
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        listing, backoff, registered = control.Listing(), Backoff(cap=HEARTBEAT_SECONDS), False
        while not self._stopping.is_set():
            request = control.ReaderHeartbeatRequest(
                reader=self._listener.report(), listing_version=listing.version
            )
            try:
                response = self._client.reader_heartbeat(request, _CALL_SECONDS)
            except FeedlineError as error:
                if registered:
                    log.info("%s; Feedline goes on with the workers that it knows", error)
                registered = False
                self._listener.on_dispatcher_error(error)
            else:
                registered = True
                listing = response.listing if response.HasField("listing") else listing
                self._listener.on_listing(listing, response.settled)
            # With nobody to read from, ask again sooner.
            if registered and listing.workers:
                backoff.reset()
                self._stopping.wait(HEARTBEAT_SECONDS)
            else:
                self._stopping.wait(backoff.next_delay())

        self._listener.on_stop()
        if registered:
            farewell = control.ReaderHeartbeatRequest(reader=self._listener.report(), leaving=True)
            with suppress(FeedlineError):
                self._client.reader_heartbeat(farewell, _FAREWELL_SECONDS)
        self._client.close()
