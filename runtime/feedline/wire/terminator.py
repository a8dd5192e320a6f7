"""Ends TLS on a TCP port, and relays those who pass to a gRPC server on a Unix socket."""

import logging
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable

from feedline.wire import http2, transports
from feedline.wire.address import Address
from feedline.wire.identity import FEEDLINE, Identity
from feedline.wire.lobby import Lobby, interrupt
from feedline.wire.refusals import CLIENT_IS_PLAIN, SERVER_WANTS_TLS, HandshakeError, RefusalLog, peer_host
from feedline.wire.tls import TlsStream

log = logging.getLogger(__name__)

MAX_HANDSHAKES = 256

_TLS_HANDSHAKE = b"\x16"
_POLL_SECONDS = 1.0
_RELAY_BYTES = 32 << 10


class Terminator(threading.Thread):
    """Each connection has a thread, so a slow one holds up no other."""

    def __init__(self, address: Address, identity: Callable[[], Identity], backend: str) -> None:
        super().__init__(name="feedline-terminator", daemon=True)
        self._listener = transports.listen_tcp(address)
        self.port: int = self._listener.getsockname()[1]
        self._identity = identity
        self._backend = backend
        self._refusals = RefusalLog()
        self._stopping = False
        self._strangers = Lobby(MAX_HANDSHAKES)
        self._hosts: dict[str, str] = {}

    def client_host(self, relay: str) -> str | None:
        """Whom the Unix socket of this name speaks for, if it is one of ours."""
        return self._hosts.get(relay)

    def stop(self) -> None:
        """Accept no more. A relay ends when gRPC hangs up on it."""
        self._stopping = True
        interrupt(self._listener)
        if self.is_alive():
            self.join()
        self._listener.close()

    def run(self) -> None:
        self._listener.settimeout(_POLL_SECONDS)
        while not self._stopping:
            try:
                self._admit(self._listener.accept()[0])
            except TimeoutError:
                self._identity()  # so that a renewal, or a broken one, is reported when it happens
            except (OSError, RuntimeError) as error:  # out of descriptors or of threads
                log.debug("could not accept a connection: %s", error)
                time.sleep(0.01)

    def _admit(self, sock: socket.socket) -> None:
        threading.Thread(target=self._serve, args=(sock,), name="feedline-relay", daemon=True).start()

    def _serve(self, sock: socket.socket) -> None:
        host = peer_host(sock).removeprefix("::ffff:")
        with sock:
            try:
                if stream := self._authenticate(sock, host):
                    self._relay(sock, stream, host)
            except HandshakeError as error:
                self._refusals.refused(host, "control", error)
            except OSError as error:
                log.debug("a connection from %s to the control port ended: %s", host, error)

    def _authenticate(self, sock: socket.socket, host: str) -> TlsStream | None:
        """None if there is nothing to relay."""
        with self._strangers.holding(lambda: interrupt(sock)):
            transports.tune_tcp(sock)
            first = sock.recv(1, socket.MSG_PEEK)
            if first == _TLS_HANDSHAKE:
                stream = TlsStream(sock, self._identity(), as_server=True)
                # In Feedline's own protocol, a client only asks whether it would be let in.
                return None if stream.accept() == FEEDLINE else stream
            if first:
                self._refusals.refused(host, "control", CLIENT_IS_PLAIN)
                http2.refuse_call(sock, SERVER_WANTS_TLS)
            return None

    def _relay(self, sock: socket.socket, stream: TlsStream, host: str) -> None:
        # Nobody can guess the name before it is bound, or bind it while it is listed.
        name = f"feedline-relay-{secrets.token_hex(16)}"
        with socket.socket(socket.AF_UNIX) as backend:
            backend.bind(f"\0{name}")
            self._hosts[name] = host
            try:
                backend.connect(f"\0{self._backend}")
                _pump(sock, stream, backend)
            finally:
                del self._hosts[name]


def _pump(sock: socket.socket, stream: TlsStream, backend: socket.socket) -> None:
    """One thread does for both directions, since gRPC reads whatever else it is doing."""
    buffer = memoryview(bytearray(_RELAY_BYTES))
    poller = select.poll()
    for each in (sock, backend):
        poller.register(each, select.POLLIN)
    while True:
        while count := stream.decrypt_into(buffer):
            backend.sendall(buffer[:count])
        for fd, _ in poller.poll():
            if fd == sock.fileno():
                stream.fetch()
            elif count := backend.recv_into(buffer):
                stream.send([buffer[:count]])
            else:
                return
