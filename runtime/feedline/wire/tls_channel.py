"""Frames inside TLS."""

import socket
from collections.abc import Sequence

from google.protobuf.message import Message

from feedline.errors import ProtocolError
from feedline.wire import frames
from feedline.wire.channel import Channel, Incoming
from feedline.wire.frames import Header, Limits
from feedline.wire.identity import FEEDLINE, Identity
from feedline.wire.tls import TlsStream


class TlsChannel(Channel):
    """The reader's end is given the `hosts` that the worker may go by, and the worker's end none.

    A descriptor cannot be encrypted, and may arrive while an earlier frame is being read. On a Unix socket,
    each frame so begins with a byte that says whether one belongs to it.
    """

    encrypted = True

    def __init__(self, sock: socket.socket, identity: Identity, hosts: Sequence[str] | None = None) -> None:
        super().__init__(sock)
        self._hosts = hosts
        self._stream = TlsStream(sock, identity, as_server=hosts is None)

    def authenticate(self) -> None:
        if self._hosts is not None:
            self._stream.connect(self._hosts)
        elif self._stream.accept() != FEEDLINE:
            raise ProtocolError("the peer does not speak Feedline's data protocol")

    def send(self, header: Message, payload: Sequence[memoryview] = (), fd: int | None = None) -> None:
        mark = bytes([fd is not None]) if self.is_local else b""
        head = mark + frames.encode_head(header, sum(map(len, payload)))
        self._stream.send([memoryview(head), *payload], fd)

    def receive(self, kind: type[Header], limits: Limits) -> Incoming[Header]:
        has_fd = self.is_local and self._receive_bytes(1)[0]
        header, payload_size = self._receive_header(self._receive_bytes(frames.PREFIX.size), kind, limits)
        if has_fd and not self._stream.descriptors:
            raise ProtocolError("a frame came without its descriptor")
        return Incoming(header, payload_size, self._stream.descriptors.popleft() if has_fd else None)

    def receive_into(self, buffer: memoryview) -> None:
        self._stream.receive_into(buffer)

    def close(self) -> None:
        self._stream.close()
        super().close()
