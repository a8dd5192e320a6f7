"""One reader's connection to a worker's process.

Each session has a thread that receives and one that sends. The process's main thread does all the computing,
one frame for each session in turn, so a reader that stops listening holds up nobody but itself.
"""

import functools
import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from feedline import spans
from feedline.errors import FeedlineError, ProtocolError, UnavailableError
from feedline.pipeline.executor import Executor
from feedline.pipeline.streams.lane_run import OpenLanes
from feedline.service.answer import Answer, Outgoing
from feedline.service.catalog import Catalog
from feedline.wire import control_pb2 as control
from feedline.wire import data_pb2 as data
from feedline.wire import frames, transports
from feedline.wire.buffers import BufferPool
from feedline.wire.channel import Channel
from feedline.wire.messages import encode_error, encode_outline, reader_label
from feedline.wire.refusals import HandshakeError, RefusalLog, peer_host
from feedline.wire.rendezvous import RendezvousKey
from feedline.wire.slots import SlotWriter

log = logging.getLogger(__name__)

MAX_QUEUED_REQUESTS = 64

_UNSENT_FRAMES = 2
_GREETING_SECONDS = 10.0
_FLUSH_SECONDS = 1.0
_PULSE_SECONDS = 0.25
_LONGEST_OPENING_SECONDS = 60.0


@dataclass
class ProcessContext:
    """What a process's sessions share."""

    worker_id: str
    device: str
    incarnation: int
    catalog: Catalog
    # Sessions that need the main thread. None only wakes it.
    runnable: "queue.SimpleQueue[Session | None]" = field(default_factory=queue.SimpleQueue)
    buffers: BufferPool = field(default_factory=lambda: BufferPool(spare=4))
    totals: control.Totals = field(default_factory=control.Totals)
    totals_lock: threading.Lock = field(default_factory=threading.Lock)  # among the sending threads
    refusals: RefusalLog = field(default_factory=RefusalLog)
    _steps: float = 0.0

    def count_steps(self, steps: float) -> None:
        """A lane's block is a fraction of a step."""
        self._steps += steps
        self.totals.steps = round(self._steps)


class Session:
    def __init__(self, channel: Channel, context: ProcessContext, number: int) -> None:
        self._number = number
        self._channel = channel
        self._context = context
        self._slots = SlotWriter() if self._channel.is_local else None
        self._executor: Executor | None = None
        self._turns: Iterator[list[Outgoing]] | None = None
        self._lanes = OpenLanes()
        self._reader = ""
        self.job: str | tuple[str, str] | None = None  # whose time its turns are, once it has greeted
        self._warned = False

        self._changed = threading.Condition()
        self._inbox: deque[data.ReaderFrame] = deque()
        self._outbox: deque[Outgoing] = deque()  # a frame stays here until it is sent
        self._pulse: tuple[Outgoing, float] | None = None  # and until when to send it
        self._scheduled = False
        self.closed_at: float | None = None

    @property
    def closed(self) -> bool:
        return self.closed_at is not None

    @property
    def computing(self) -> bool:
        return self._turns is not None

    def disown(self) -> None:
        """In a fork, whose copy of the socket would hide this process's death from the reader."""
        self._channel.close()

    def start(self) -> None:
        threading.Thread(target=self._receive_loop, name="feedline-receive", daemon=True).start()

    # --- The main thread

    def take_turn(self) -> None:
        try:
            if not self.closed:
                self._work()
        except FeedlineError as error:
            log.warning("refused a reader: %s", error)
            self._send(Outgoing(data.WorkerFrame(refusal=encode_error(error))))
            self._flush()
            self._close()
        with self._changed:
            self._scheduled = False
            self._schedule()

    def go_away(self) -> None:
        """Tell the reader to ask for no more. It hangs up once it has what it asked for."""
        if self._executor and not self._warned:
            self._warned = True
            self._send(Outgoing(data.WorkerFrame(go_away=data.GoAway())))

    def _work(self) -> None:
        if self._turns is None:
            with self._changed:
                message = self._inbox.popleft()
            if self._executor is None:
                self._welcome(message.hello)
                return
            self._turns = self._answer(message.request, self._executor)
        outgoing = next(self._turns)
        for frame in outgoing:
            self._context.count_steps(frame.steps * frame.share)
            self._context.totals.bytes += frame.nbytes
            self._send(frame)
        final = outgoing[-1].header
        self._context.totals.failures += final.HasField("failure")
        if final.steps.last or final.HasField("failure"):
            # Runs the generator's own ending.
            next(self._turns, None)
            self._turns = None

    def _welcome(self, hello: data.Hello) -> None:
        context = self._context
        if hello.protocol_version < 1:
            raise ProtocolError("a connection must open with a greeting that has a protocol version")
        if hello.worker_id != context.worker_id:
            raise UnavailableError(f"this address now belongs to worker {context.worker_id}")
        self._executor, code_version = context.catalog.open(hello.pipeline, hello.params)
        self._reader = reader_label(hello.pipeline, hello.reader_id)
        self.job = hello.job or (hello.pipeline, hello.params)
        welcome = data.Welcome(
            protocol_version=min(hello.protocol_version, frames.PROTOCOL_VERSION),
            device=context.device,
            incarnation=context.incarnation,
            outline=encode_outline(self._executor.outline),
            code_version=code_version,
        )
        self._send(Outgoing(data.WorkerFrame(welcome=welcome)))

    def _answer(self, request: data.Request, executor: Executor) -> Iterator[list[Outgoing]]:
        if RendezvousKey.parse(request.key).src_incarnation != self._context.incarnation:
            raise ProtocolError(f"the request {request.key} is for another incarnation of this worker")
        if request.isolate:
            self._send(Outgoing(data.WorkerFrame(started=data.Started(key=request.key))))
            self._flush()
        answer = Answer(request, self._reader, executor, self._context.buffers, self._slots, self._lanes)
        if pulse := answer.pulse():
            with self._changed:
                self._pulse = pulse, time.monotonic() + _LONGEST_OPENING_SECONDS
                self._changed.notify_all()
        yield from answer.turns()
        if request.isolate:
            self._flush()

    def _send(self, frame: Outgoing) -> None:
        with self._changed:
            self._pulse = None
            if self.closed:
                _close_fd(frame)
            else:
                self._outbox.append(frame)
                self._changed.notify_all()

    def _flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.closed or not self._outbox, _FLUSH_SECONDS)

    # --- Any thread

    def _schedule(self) -> None:
        has_work = self._turns is not None or self._inbox
        if has_work and len(self._outbox) < _UNSENT_FRAMES and not (self._scheduled or self.closed):
            self._scheduled = True
            self._context.runnable.put(self)

    def _close(self) -> None:
        with self._changed:
            if not self.closed:
                self.closed_at = time.monotonic()
                self._channel.interrupt()
                self._changed.notify_all()
        self._context.runnable.put(None)

    # --- The session's own threads

    def _receive_loop(self) -> None:
        sender = threading.Thread(target=self._send_loop, name="feedline-send", daemon=True)
        sock = self._channel.socket
        host = peer_host(sock)
        try:
            sender.start()
            if not self._channel.is_local:
                transports.tune_tcp(sock)
            self._channel.authenticate()
            sock.settimeout(_GREETING_SECONDS)
            greeting = self._receive()
            sock.settimeout(None)
            self._accept(greeting)
            while True:
                self._accept(self._receive())
        except HandshakeError as error:
            self._context.refusals.refused(host, "data", error)
        except ProtocolError as error:
            log.warning("hung up on a reader: %s", error)
        except OSError as error:
            log.debug("a reader is gone: %s", error)
        finally:
            self._close()
            if sender.is_alive():
                sender.join()
            for frame in self._outbox:
                _close_fd(frame)
            self._outbox.clear()
            self._channel.close()

    def _receive(self) -> data.ReaderFrame:
        frame = self._channel.receive(data.ReaderFrame, frames.FROM_READER)
        if frame.fd is not None:
            os.close(frame.fd)
        return frame.header

    def _accept(self, message: data.ReaderFrame) -> None:
        if self._slots:
            self._slots.release(message.request.released_slots)
            self._slots.retire(message.request.retired_slots)
        with self._changed:
            if len(self._inbox) >= MAX_QUEUED_REQUESTS:
                raise ProtocolError(f"it queued more than {MAX_QUEUED_REQUESTS} requests")
            self._inbox.append(message)
            self._schedule()

    def _send_loop(self) -> None:
        try:
            while self._send_next():
                pass
        except OSError:
            self._close()

    def _wait_or_pulse(self) -> None:
        """While a lane opens, the reader must not take us for frozen, and have another replay it as well."""
        if not self._changed.wait(_PULSE_SECONDS if self._pulse else None) and self._pulse:
            frame, until = self._pulse
            self._outbox.append(frame)
            if time.monotonic() > until:
                self._pulse = None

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
            facts = (
                self._number,
                self._reader,
                frame.header.steps.key,
                frame.steps,
                frame.nbytes,
                began,
                ended,
            )
            recorder.add_later(1, functools.partial(_send_span, *facts))
        with self._changed:
            _close_fd(self._outbox.popleft())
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
