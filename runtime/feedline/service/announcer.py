"""A worker's heartbeats to the dispatcher."""

import logging
import threading
from collections.abc import Callable

from feedline.errors import FeedlineError
from feedline.wire import control_pb2 as control
from feedline.wire.address import Address
from feedline.wire.credentials import Credentials
from feedline.wire.refusals import HandshakeError, RefusalLog
from feedline.wire.retry import Backoff
from feedline.wire.rpc import HEARTBEAT_SECONDS, DispatcherClient, heartbeat_pause

log = logging.getLogger(__name__)

_CALL_SECONDS = 2.0


class Announcer(threading.Thread):
    """On its own thread, so that an unreachable dispatcher never delays a reader's connection."""

    def __init__(
        self, dispatcher: Address, credentials: Credentials, describe: Callable[[], control.Worker]
    ) -> None:
        super().__init__(name="feedline-announcer", daemon=True)
        self._client = DispatcherClient(dispatcher, credentials)
        self._refusals = RefusalLog()
        self._describe = describe
        self._leaving = False
        self._hurry = threading.Event()
        self.accepted = False

    def hurry(self) -> None:
        """Send the next heartbeat now."""
        self._hurry.set()

    def leave(self) -> None:
        self._leaving = True
        self._hurry.set()
        if self.is_alive():
            self.join(_CALL_SECONDS)

    def run(self) -> None:
        backoff, reachable, leaving = Backoff(cap=HEARTBEAT_SECONDS), None, False
        while not leaving:
            self._hurry.clear()
            leaving = self._leaving
            request = control.WorkerHeartbeatRequest(worker=self._describe(), leaving=leaving)
            try:
                pause = heartbeat_pause(self._client.worker_heartbeat(request, _CALL_SECONDS).pause_seconds)
            except FeedlineError as error:
                if isinstance(error, HandshakeError):
                    self._refusals.warn(f"{error}; will keep trying")
                elif reachable is not False and not leaving:
                    log.warning("%s; will keep trying", error)
                reachable = False
            else:
                if not reachable:
                    log.info("registered with the dispatcher at %s", self._client.address)
                reachable = self.accepted = True
                backoff.reset()
            if not leaving:
                self._hurry.wait(pause if reachable else backoff.next_delay())
        self._client.close()
