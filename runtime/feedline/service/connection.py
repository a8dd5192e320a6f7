"""The socket of one reader, with a thread that receives and one that sends.

The main thread meets only their queues, so a reader that stops listening holds up nobody but itself.
"""

import functools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from feedline import spans
from feedline.errors import ProtocolError
from feedline.service.answer import Outgoing
from feedline.service.context import ProcessContext
from feedline.wire import data_pb2 as data
from feedline.wire import frames, transports
from feedline.wire.channel import Channel
from feedline.wire.refusals import HandshakeError, peer_host
from feedline.wire.rendezvous import RendezvousKey
from feedline.wire.slots import SlotWriter

log = logging.getLogger(__name__)

MAX_QUEUED_REQUESTS = 64
MAX_QUEUED_BYTES = 4 * frames.FROM_READER.header

_UNSENT_FRAMES = 2
_FLUSH_SECONDS = 1.0
_PULSE_SECONDS = 0.25
_SIGN_OF_LIFE_SECONDS = 1.0
_LONGEST_OPENING_SECONDS = 60.0


class Connection:
    def __init__(
        self, channel: Channel, context: ProcessContext, number: int, ask_turn: Callable[[], None]
    ) -> None:
        """It calls `ask_turn` when there is work and room for the result, and once more when it closes."""
        self._channel = channel
        self._context = context
        self._number = number
        self._ask_turn: Callable[[], None] | None = ask_turn
        self.slots = SlotWriter() if channel.is_local else None
        self.reader = ""
        """Its name in a trace."""

        self._changed = threading.Condition()
        self._inbox: deque[tuple[data.ReaderFrame, int]] = deque()  # each with its size
        self._inbox_bytes = 0
        self._outbox: deque[Outgoing] = deque()  # a frame stays here until it is sent
        self._pulse: tuple[Outgoing, float] | None = None  # and until when to send it
        self._has_turn = self._unfinished = False
        # The sender of an idle connection sets no timer: a thousand of them would fight over the GIL.
        self._dormant = False
        self._signs_of_life = False  # only after the welcome, and only where a network can fail
        self.closed_at: float | None = None

    @property
    def closed(self) -> bool:
        return self.closed_at is not None

    def start(self) -> None:
        try:
            threading.Thread(target=self._receive_loop, name="feedline-receive", daemon=True).start()
        except RuntimeError as error:
            self._context.refusals.warn(f"turned a reader away: {error}")
            self.close()
            self._channel.close()

    def close(self) -> None:
        with self._changed:
            # Let go of, so that no cycle keeps the session and its slots.
            ask_turn, self._ask_turn = self._ask_turn, None
            if ask_turn:
                self.closed_at = time.monotonic()
                self._channel.interrupt()
                self._changed.notify_all()
                ask_turn()

    def disown(self) -> None:
        """In a fork, whose copy of the socket would hide this process's death from the reader."""
        self._channel.close()

    # --- The main thread

    def take(self) -> data.ReaderFrame:
        with self._changed:
            message, size = self._inbox.popleft()
            self._inbox_bytes -= size
        return message

    def send(self, frame: Outgoing) -> None:
        with self._changed:
            self._pulse = None
            if self.closed:
                _close_fd(frame)
            else:
                self._outbox.append(frame)
                self._changed.notify_all()

    def pulse(self, frame: Outgoing) -> None:
        """Repeat it until the next `send`, or the reader takes us for frozen and has another do the work."""
        with self._changed:
            self._pulse = frame, time.monotonic() + _LONGEST_OPENING_SECONDS
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.closed or not self._outbox, _FLUSH_SECONDS)

    def end_turn(self, unfinished: bool) -> None:
        with self._changed:
            self._has_turn, self._unfinished = False, unfinished
            self._schedule()

    def _schedule(self) -> None:
        has_work = self._unfinished or self._inbox
        if has_work and len(self._outbox) < _UNSENT_FRAMES and not self._has_turn and self._ask_turn:
            self._has_turn = True
            self._ask_turn()
            if self._dormant:
                self._dormant = False
                self._changed.notify_all()

    # --- The receiving thread

    def _receive_loop(self) -> None:
        sender = threading.Thread(target=self._send_loop, name="feedline-send", daemon=True)
        host = peer_host(self._channel.socket)
        try:
            greeting = self._receive_greeting()
            sender.start()
            self._accept(greeting)
            while True:
                self._accept(self._receive())
        except HandshakeError as error:
            self._context.refusals.refused(host, "data", error)
        except (ProtocolError, RuntimeError) as error:  # the second when there is no thread to be had
            self._context.refusals.warn(f"hung up on a reader: {error}")
        except OSError as error:
            log.debug("a reader is gone: %s", error)
        finally:
            self.close()
            if sender.is_alive():
                sender.join()
            while self._outbox:
                _close_fd(self._outbox.pop())
            self._channel.close()

    def _receive_greeting(self) -> data.ReaderFrame:
        with self._context.ungreeted.holding(self._channel.interrupt):
            self._channel.socket.setblocking(True)
            if not self._channel.is_local:
                transports.tune_tcp(self._channel.socket)
            self._channel.authenticate()
            return self._receive()

    def _receive(self) -> data.ReaderFrame:
        frame = self._channel.receive(data.ReaderFrame, frames.FROM_READER)
        if frame.fd is not None:
            os.close(frame.fd)
        return frame.header

    def _accept(self, message: data.ReaderFrame) -> None:
        if self.slots:
            self.slots.release(message.request.released_slots)
            self.slots.retire(message.request.retired_slots)
        size = message.ByteSize()
        with self._changed:
            if len(self._inbox) >= MAX_QUEUED_REQUESTS or self._inbox_bytes + size > MAX_QUEUED_BYTES:
                raise ProtocolError(
                    f"it queued more than {MAX_QUEUED_REQUESTS} requests or {MAX_QUEUED_BYTES} bytes"
                )
            self._inbox.append((message, size))
            self._inbox_bytes += size
            self._schedule()

    # --- The sending thread

    def _send_loop(self) -> None:
        try:
            while self._send_next():
                pass
        except OSError as error:
            log.debug("a reader is gone: %s", error)
        finally:
            self.close()

    def _wait_or_pulse(self) -> None:
        idle_seconds = _SIGN_OF_LIFE_SECONDS if self._signs_of_life and not self._dormant else None
        if self._changed.wait(_PULSE_SECONDS if self._pulse else idle_seconds):
            return
        if self._pulse:
            frame, until = self._pulse
            self._outbox.append(frame)
            if time.monotonic() > until:
                self._pulse = None
        elif self._signs_of_life and self._has_turn and not self._outbox:
            # A frame of no kind, so that the reader can tell a long wait from a dead connection.
            self._outbox.append(Outgoing(data.WorkerFrame()))
        else:
            self._dormant = not self._has_turn

    def _send_next(self) -> bool:
        with self._changed:
            while not (self.closed or self._outbox):
                self._wait_or_pulse()
            if self.closed:
                return False
            frame = self._outbox[0]
        began = time.monotonic_ns()
        self._channel.send(frame.header, frame.payload, frame.fd)
        ended = time.monotonic_ns()
        with self._context.totals_lock:
            self._context.totals.send_seconds += (ended - began) / 1e9
        if (recorder := spans.recorder) and frame.steps:
            facts = self._number, self.reader, frame.header.steps.key, frame.steps, frame.nbytes, began, ended
            recorder.add_later(1, functools.partial(_send_span, *facts))
        with self._changed:
            _close_fd(self._outbox.popleft())
            self._signs_of_life = not self._channel.is_local
            self._changed.notify_all()
            self._schedule()
        return True


def _send_span(
    connection: int, reader: str, key: str, steps: int, size: int, began_ns: int, ended_ns: int
) -> list[spans.Span]:
    step_id = RendezvousKey.parse(key).step_id
    details: spans.Details = {"step_id": step_id, "reader": reader, "key": key, "steps": steps, "bytes": size}
    # Sends to different readers overlap, so each connection has a row.
    return [spans.Span(f"send {connection}", "send", began_ns, ended_ns, details)]


def _close_fd(frame: Outgoing) -> None:
    if frame.fd is not None:
        os.close(frame.fd)
