"""A worker's data port. It reads only which process a reader wants, and hands the connection over."""

import logging
import selectors
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from feedline.errors import ProtocolError
from feedline.wire import frames, transports
from feedline.wire.address import Address

log = logging.getLogger(__name__)

MAX_SILENT_CONNECTIONS = 256

_PREAMBLE_SECONDS = 10.0


@dataclass
class _Pending:
    deadline: float
    received: bytes = b""


class Acceptor:
    def __init__(self, address: Address, worker_id: str) -> None:
        self._listeners = [transports.listen_tcp(address)]
        self.port: int = self._listeners[0].getsockname()[1]
        if transports.HAS_SHARED_MEMORY:
            self._listeners.append(transports.listen_local(worker_id))
        self._selector = selectors.DefaultSelector()
        for listener in self._listeners:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, listener)
        self._pending: dict[socket.socket, _Pending] = {}  # oldest first

    def poll(self, timeout: float, hand_over: Callable[[int, socket.socket], None]) -> None:
        for key, _ in self._selector.select(timeout):
            sock = key.data
            if sock in self._listeners:
                self._accept(sock)
            elif sock in self._pending:
                self._read_preamble(sock, hand_over)
        now = time.monotonic()
        for sock, pending in list(self._pending.items()):
            if pending.deadline <= now or len(self._pending) > MAX_SILENT_CONNECTIONS:
                self._forget(sock)

    def close(self) -> None:
        for sock in (*self._listeners, *self._pending):
            sock.close()
        self._selector.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except OSError as error:
            log.debug("could not accept a connection: %s", error)
            return
        sock.setblocking(False)
        self._pending[sock] = _Pending(time.monotonic() + _PREAMBLE_SECONDS)
        self._selector.register(sock, selectors.EVENT_READ, sock)

    def _read_preamble(self, sock: socket.socket, hand_over: Callable[[int, socket.socket], None]) -> None:
        pending = self._pending[sock]
        try:
            more = sock.recv(frames.PREAMBLE.size - len(pending.received))
            pending.received += more
            if more and len(pending.received) < frames.PREAMBLE.size:
                return
            if more:
                hand_over(frames.decode_preamble(pending.received), sock)
        except BlockingIOError:
            return
        except (OSError, ProtocolError) as error:
            log.debug("dropped a connection to the data port: %s", error)
        self._forget(sock)

    def _forget(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)
        del self._pending[sock]
        sock.close()
