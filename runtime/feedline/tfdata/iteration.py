"""One epoch of a job on TensorFlow's servers: the heartbeats that list its tasks, and the reading of each."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from feedline.errors import ConfigError, FeedlineError, ProtocolError, UnavailableError
from feedline.tfdata.elements import Envelope, open_envelope
from feedline.tfdata.inbox import Inbox, Slot
from feedline.tfdata.protocol import TRANSFER_PROTOCOL, UnknownIdError
from feedline.tfdata.protos.service_pb2 import IterationClient, Nothing, TaskList
from feedline.tfdata.stock import StockDispatcher, StockWorker
from feedline.wire.address import Address
from feedline.wire.retry import Backoff

MAX_TASKS = 4096

_HEARTBEAT_SECONDS = 1.0
_FAREWELL_SECONDS = 1.0
_SKIP_SECONDS = 0.002
# A task has one request at a time, which keeps its order. Its other threads decode meanwhile.
_THREADS_PER_TASK = 2

Decode = Callable[[memoryview, bool], tuple[Any, int]]


class _Task:
    def __init__(
        self, task_id: int, address: Address, inbox: Inbox, decode: Decode, on_end: Callable[[], None]
    ) -> None:
        self._id = task_id
        self._worker = StockWorker(address)
        self._inbox, self._decode, self._on_end = inbox, decode, on_end
        self._turn = threading.Lock()
        self._backoff = Backoff()
        self.ended = False
        """It asks for no more. An answer that is on its way is still taken."""
        self.trouble = ""
        for _ in range(_THREADS_PER_TASK):
            threading.Thread(target=self._fetch_all, name=f"feedline-tfdata-{task_id}", daemon=True).start()

    def close(self) -> None:
        self.ended = True
        self._worker.close()

    def _fetch_all(self) -> None:
        while self._fetch_one():
            pass
        self._worker.close()

    def _fetch_one(self) -> bool:
        with self._turn:
            if self.ended or not self._inbox.admit():
                return False
            envelope, slot = self._ask(), None
            if envelope.element is not None:
                slot = Slot(len(envelope.element))
            self._inbox.answered(slot)
            if envelope.end_of_sequence:
                self.ended = True
                self._on_end()
            elif not slot:
                time.sleep(self._backoff.next_delay() if self.trouble else _SKIP_SECONDS)
        if slot and envelope.element is not None:
            try:
                self._inbox.fill(slot, *self._decode(envelope.element, envelope.compressed))
            except (FeedlineError, MemoryError) as error:
                reason = f"cannot read an element from the worker at {self._worker.address}: {error}"
                self._inbox.fill(slot, ProtocolError(reason), slot.nbytes)
        return True

    def _ask(self) -> Envelope:
        try:
            envelope = open_envelope(self._worker.get_element(self._id))
        except UnavailableError as error:
            self.trouble = f"the worker at {error}"
        except FeedlineError as error:
            self._inbox.end(error)
        else:
            self.trouble = ""
            self._backoff.reset()
            return envelope
        return Envelope(None, compressed=False, end_of_sequence=False)


class Iteration(threading.Thread):
    """Fills `inbox` until it is stopped."""

    def __init__(self, dispatcher: Address, client: IterationClient, inbox: Inbox, decode: Decode) -> None:
        super().__init__(name="feedline-tfdata", daemon=True)
        self.inbox = inbox
        self._dispatcher = StockDispatcher(dispatcher)
        self._client, self._decode = client, decode
        self._tasks: dict[int, _Task] = {}
        self._trouble = ""
        # Not an Event, whose lock this thread may hold when the garbage collector has it call `stop`.
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopped = False
        self.start()

    def stop(self, reason: str) -> None:
        self._stopped = True
        self.inbox.discard(FeedlineError(reason))
        self._wake()

    def awaited(self) -> str:
        tasks = [task for task in list(self._tasks.values()) if not task.ended]
        if troubles := [trouble for trouble in (self._trouble, *(task.trouble for task in tasks)) if trouble]:
            return "; ".join(troubles[:3])
        if tasks:
            return "the workers are slow or frozen"
        return f"the dispatcher at {self._dispatcher.address} lists no worker with anything to read"

    def run(self) -> None:
        try:
            self._follow()
        except UnknownIdError as error:
            self.inbox.end(
                FeedlineError(f"the dispatcher has forgotten this epoch, as after a restart: {error}")
            )
        except FeedlineError as error:
            self.inbox.end(error)
        while not self._stopped:  # answers may still be on their way
            self._pause(None)
        for task in self._tasks.values():
            task.close()
        with suppress(FeedlineError):
            self._dispatcher.call("ReleaseIterationClient", self._client, Nothing, _FAREWELL_SECONDS)
        self._dispatcher.close()

    def _follow(self) -> None:
        eager = Backoff(first=0.01, cap=_HEARTBEAT_SECONDS)
        while not self._stopped:
            try:
                listing = self._dispatcher.call("ClientHeartbeat", self._client, TaskList)
            except UnavailableError as error:
                self._trouble = f"the dispatcher at {error}"
            else:
                self._trouble = ""
                if listing.iteration_finished:
                    self.inbox.end()
                    return
                self._update(listing)
            # With nothing to read, the news that we wait for is the end, or a first worker.
            reading = any(not task.ended for task in self._tasks.values())
            if reading:
                eager.reset()
            if not self._stopped:
                self._pause(_HEARTBEAT_SECONDS if reading else eager.next_delay())

    def _wake(self) -> None:
        self._wakes.put(None)

    def _pause(self, seconds: float | None) -> None:
        with suppress(queue.Empty):
            self._wakes.get(timeout=seconds)
            while True:
                self._wakes.get_nowait()

    def _update(self, listing: TaskList) -> None:
        listed = {task.id: task for task in listing.tasks}
        if len(listed) > MAX_TASKS:
            raise ProtocolError(f"the dispatcher lists {len(listed)} tasks, past the limit of {MAX_TASKS}")
        for task_id, task in self._tasks.items():
            task.ended = task.ended or task_id not in listed
        self.inbox.tasks = max(1, len(listed))
        for task_id in sorted(listed.keys() - self._tasks.keys()):
            self._tasks[task_id] = _Task(
                task_id, _address_of(listed[task_id]), self.inbox, self._decode, self._wake
            )


def _address_of(task: TaskList.Task) -> Address:
    addresses = (each.address for each in task.transfers if each.protocol == TRANSFER_PROTOCOL)
    try:
        return Address.parse(next(addresses, task.worker_address))
    except ConfigError as error:
        raise ProtocolError(f"the dispatcher lists a worker that cannot be dialled: {error}") from None
