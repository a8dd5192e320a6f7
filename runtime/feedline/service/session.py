"""What a worker's process says to one reader. The main thread gives each session a frame's work in turn."""

import logging
from collections.abc import Iterator

from feedline.errors import FeedlineError, ProtocolError, UnavailableError
from feedline.pipeline.executor import Executor
from feedline.pipeline.streams.lane_run import OpenLanes
from feedline.service.answer import Answer, Outgoing
from feedline.service.catalog import Offer
from feedline.service.connection import Connection
from feedline.service.context import ProcessContext
from feedline.wire import data_pb2 as data
from feedline.wire import frames
from feedline.wire.channel import Channel
from feedline.wire.messages import encode_error, encode_outline, reader_label, sendable
from feedline.wire.rendezvous import RendezvousKey

log = logging.getLogger(__name__)

_LONGEST_LOGGED = 8 << 10


class Session:
    def __init__(self, channel: Channel, context: ProcessContext, number: int) -> None:
        self._context = context
        self._connection = Connection(channel, context, number, lambda: context.runnable.put(self))
        self._offer: Offer | None = None
        self._turns: Iterator[list[Outgoing]] | None = None
        self._lanes = OpenLanes()
        self.job: str | tuple[str, str] | None = None  # whose time its turns are, once it has greeted
        self._warned = False

    @property
    def closed(self) -> bool:
        return self._connection.closed

    @property
    def closed_at(self) -> float | None:
        return self._connection.closed_at

    @property
    def computing(self) -> bool:
        return self._turns is not None

    def start(self) -> None:
        self._connection.start()

    def disown(self) -> None:
        self._connection.disown()

    def take_turn(self) -> None:
        if self.closed:
            self._end()
            return
        try:
            self._work()
        except FeedlineError as error:
            self._context.refusals.warn(f"refused a reader: {sendable(str(error), _LONGEST_LOGGED)}")
            self._refuse(error)
        except Exception as error:  # such as MemoryError, for which the other readers need not pay
            log.exception("could not serve a reader")
            self._refuse(UnavailableError(f"the worker failed: {error!r}"))
        self._connection.end_turn(unfinished=self.computing)

    def go_away(self) -> None:
        """Tell the reader to ask for no more. It hangs up once it has what it asked for."""
        if self._offer and not self._warned:
            self._warned = True
            self._connection.send(Outgoing(data.WorkerFrame(go_away=data.GoAway())))

    def _refuse(self, error: FeedlineError) -> None:
        self._connection.send(Outgoing(data.WorkerFrame(refusal=encode_error(error))))
        self._connection.flush()
        self._connection.close()

    def _end(self) -> None:
        offer, self._offer, self._turns = self._offer, None, None
        if offer:
            self._context.catalog.release(offer)
        self._context.runnable.put(None)  # so that the process drops this session

    def _work(self) -> None:
        if self._turns is None:
            message = self._connection.take()
            if self._offer is None:
                self._welcome(message.hello)
                return
            self._turns = self._answer(message.request, self._offer.executor)
        outgoing = next(self._turns)
        for frame in outgoing:
            self._context.count_steps(frame.steps * frame.share)
            self._context.totals.bytes += frame.nbytes
            self._connection.send(frame)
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
        self._offer = offer = context.catalog.open(hello.pipeline, hello.params)
        self._connection.reader = reader_label(hello.pipeline, hello.reader_id)
        self.job = hello.job or (hello.pipeline, hello.params)
        welcome = data.Welcome(
            protocol_version=min(hello.protocol_version, frames.PROTOCOL_VERSION),
            device=context.device,
            incarnation=context.incarnation,
            outline=encode_outline(offer.executor.outline),
            code_version=offer.code_version,
        )
        self._connection.send(Outgoing(data.WorkerFrame(welcome=welcome)))

    def _answer(self, request: data.Request, executor: Executor) -> Iterator[list[Outgoing]]:
        connection, buffers = self._connection, self._context.buffers
        if RendezvousKey.parse(request.key).src_incarnation != self._context.incarnation:
            raise ProtocolError(f"the request {request.key} is for another incarnation of this worker")
        if request.isolate:
            connection.send(Outgoing(data.WorkerFrame(started=data.Started(key=request.key))))
            connection.flush()
        answer = Answer(request, connection.reader, executor, buffers, connection.slots, self._lanes)
        if pulse := answer.pulse():
            connection.pulse(pulse)
        yield from answer.turns()
        if request.isolate:
            connection.flush()
