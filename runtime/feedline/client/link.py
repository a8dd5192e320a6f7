"""One connection to one process of a worker, kept open by a thread of its own."""

import errno
import logging
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from feedline.client.peers import Request
from feedline.errors import FeedlineError, ProtocolError
from feedline.pipeline.block import BLOCK_BYTES
from feedline.pipeline.plan import Reading
from feedline.wire import data_pb2 as data
from feedline.wire import frames, transports
from feedline.wire.address import Address
from feedline.wire.buffers import BufferPool, Bytes
from feedline.wire.channel import Channel, Incoming
from feedline.wire.credentials import Credentials
from feedline.wire.delivery import Delivery
from feedline.wire.layout import decode_blocks
from feedline.wire.messages import decode_error
from feedline.wire.news import read_news
from feedline.wire.refusals import SERVER_WANTS_TLS, HandshakeError
from feedline.wire.rendezvous import RendezvousKey
from feedline.wire.retry import Backoff
from feedline.wire.slots import SlotReader

log = logging.getLogger("feedline")

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# Runs are sized from earlier steps. This bounds the damage when later ones are far larger.
_RUN_BYTE_LIMIT = 2 * BLOCK_BYTES


@dataclass(frozen=True)
class Endpoint:
    worker_id: str
    address: Address
    process: int


@dataclass(frozen=True)
class Caller:
    """What a reader says on every connection."""

    reader_id: str
    pipeline: str
    params: str
    device: str
    shared_memory: bool
    credentials: Credentials
    service_host: str
    """A worker's certificate may name this, since none can know the worker's own address."""
    job: str = ""


class LinkListener(Protocol):
    """Called on the link's thread."""

    def on_open(self, link: "Link", welcome: data.Welcome) -> None: ...
    def on_steps(self, link: "Link", key: RendezvousKey, delivery: Delivery, last: bool) -> None: ...
    def on_failure(self, link: "Link", key: RendezvousKey, error: FeedlineError) -> None: ...
    def on_started(self, link: "Link", key: RendezvousKey) -> None: ...
    def on_go_away(self, link: "Link") -> None: ...
    def on_close(self, link: "Link", error: Exception) -> None: ...


class Link(threading.Thread):
    def __init__(
        self, endpoint: Endpoint, caller: Caller, buffers: BufferPool, listener: LinkListener
    ) -> None:
        super().__init__(name=f"feedline-link-{endpoint.worker_id}-{endpoint.process}", daemon=True)
        self.endpoint = endpoint
        self._caller = caller
        self._buffers = buffers
        self._listener = listener
        self._retired = threading.Event()
        self._channel: Channel | None = None
        self._channel_lock = threading.Lock()
        self._welcome = data.Welcome()
        self._slots = SlotReader()
        self._shared_memory = caller.shared_memory
        self.transport = ""
        self.blameless = False
        """If the connection ends now, no step has killed the process: its answer had begun, or we hung up."""

    def ask(self, request: Request, reading: Reading) -> None:
        """Never blocks, since only a few small requests are ever unanswered."""
        source, caller = self._welcome, self._caller
        key = RendezvousKey(
            source.device, source.incarnation, caller.device, caller.pipeline, *request.start, request.step_id
        )
        released, retired = self._slots.take_returned()
        message = data.Request(
            key=str(key),
            steps=request.steps,
            seed=reading.seed,
            rank=reading.rank,
            world_size=reading.world_size,
            repeat=reading.repeat,
            byte_limit=_RUN_BYTE_LIMIT,
            isolate=request.isolate,
            released_slots=released,
            retired_slots=retired,
        )
        if request.lane:
            message.lane, message.cursor = request.lane
        # The receiving side sees a broken connection too, and reports it.
        with self._channel_lock, suppress(OSError):
            if self._channel:
                self._channel.send(data.ReaderFrame(request=message))

    def hang_up(self) -> None:
        """End the present connection. The link dials again unless it is retired."""
        with self._channel_lock:
            if self._channel:
                self.blameless = True
                self._channel.interrupt()

    def silence(self) -> float:
        """Seconds since a byte moved on the present connection, as far as is known."""
        with self._channel_lock:
            return transports.silence(self._channel.socket) if self._channel else 0.0

    def retire(self) -> None:
        """Dial no more."""
        self._retired.set()

    @property
    def retired(self) -> bool:
        return self._retired.is_set()

    def run(self) -> None:
        backoff = Backoff()
        while not self.retired:
            try:
                channel = self._dial()
                self._greet(channel)
                backoff.reset()
                while True:
                    self._receive(channel)
            except Exception as error:
                self._listener.on_close(self, error)
                if self._shared_memory and isinstance(error, OSError) and error.errno in _OUT_OF_RESOURCES:
                    log.warning("Feedline falls back from shared memory to TCP: %s", error)
                    self._shared_memory = False
            with self._channel_lock:
                if self._channel:
                    self._channel.close()
                self._channel, self._slots = None, SlotReader()
            self._retired.wait(backoff.next_delay())

    def _dial(self) -> Channel:
        sock = transports.connect_local(self.endpoint.worker_id) if self._shared_memory else None
        address = self.endpoint.address
        channel = self._caller.credentials.data_channel(
            sock or transports.connect_tcp(address), [self._caller.service_host, address.host]
        )
        with self._channel_lock:
            self._channel, self.blameless = channel, False
        if self.retired:
            raise ConnectionAbortedError("the link was retired")
        self.transport = "shared memory" if channel.is_local else "tcp"
        return channel

    def _greet(self, channel: Channel) -> None:
        hello = data.Hello(
            protocol_version=frames.PROTOCOL_VERSION,
            worker_id=self.endpoint.worker_id,
            reader_id=self._caller.reader_id,
            pipeline=self._caller.pipeline,
            params=self._caller.params,
            job=self._caller.job,
        )
        channel.socket.sendall(frames.encode_preamble(self.endpoint.process, channel.encrypted))
        channel.authenticate()
        channel.send(data.ReaderFrame(hello=hello))
        reply = self._next_frame(channel).header
        if reply.refusal.reason == SERVER_WANTS_TLS:
            raise HandshakeError(SERVER_WANTS_TLS)
        if reply.HasField("refusal"):
            raise decode_error(reply.refusal)
        if not reply.HasField("welcome"):
            raise ProtocolError("the worker did not answer the greeting")
        self._welcome = reply.welcome
        self._listener.on_open(self, reply.welcome)

    def _next_frame(self, channel: Channel) -> Incoming[data.WorkerFrame]:
        frame = channel.receive(data.WorkerFrame, frames.FROM_WORKER)
        if frame.fd is not None:
            try:
                self._slots.adopt(frame.header.steps.slot.id, frame.fd)
            finally:
                os.close(frame.fd)
        return frame

    def _receive(self, channel: Channel) -> None:
        frame = self._next_frame(channel)
        message, listener = frame.header, self._listener
        payload = self._payload(channel, frame)
        # A kind from a later release is skipped.
        match message.WhichOneof("kind"):
            case "steps":
                layout = message.steps.layout
                # Blocks wait for all other lanes', and many lanes would soon hold all of the few slots.
                views = not (message.steps.HasField("facts") and message.steps.HasField("slot"))
                blocks, size = decode_blocks(layout, payload, views), len(layout) + len(payload)
                del payload  # so that its slot is free by the next request, if no step is a view of it
                delivery = Delivery(blocks, read_news(message.steps), size)
                listener.on_steps(self, self._key(message.steps.key), delivery, message.steps.last)
            case "failure":
                listener.on_failure(self, self._key(message.failure.key), decode_error(message.failure.error))
            case "started":
                listener.on_started(self, self._key(message.started.key))
            case "go_away":
                listener.on_go_away(self)
            case "refusal":
                raise decode_error(message.refusal)

    def _payload(self, channel: Channel, frame: Incoming[data.WorkerFrame]) -> Bytes:
        steps = frame.header.steps
        if steps.HasField("slot") and not frame.payload_size:
            return self._slots.view(steps.slot.id, steps.slot.size)
        payload = self._buffers.acquire(frame.payload_size)
        try:
            channel.receive_into(payload.data)
        except OSError:
            self.blameless = True
            raise
        return payload

    def _key(self, text: str) -> RendezvousKey:
        key = RendezvousKey.parse(text)
        if key.src_incarnation != self._welcome.incarnation or key.dst_device != self._caller.device:
            raise ProtocolError(f"the transfer {text} does not belong to this connection")
        return key
