"""Just enough HTTP/2 to tell a plaintext gRPC client, in its own terms, why it is refused."""

import socket
import struct

from feedline.wire import transports

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct(">IBI")  # three bytes of length and one of type, flags, stream
_HEADERS, _SETTINGS = 1, 4
_ACK, _END_STREAM_AND_HEADERS = 1, 5
_UNAUTHENTICATED = "16"
_MOST_FRAMES = 16
_LONGEST_FRAME = 16 << 10
_LONGEST_FIELD = 126  # so that its length takes one byte


def refuse_call(sock: socket.socket, reason: str) -> None:
    """Fail the client's first call. Nothing that it sends is interpreted, beyond the frames' own headers."""
    with sock.makefile("rb") as incoming:
        if incoming.read(len(_PREFACE)) != _PREFACE:
            return
        sock.sendall(_frame(_SETTINGS, 0, 0))
        for _ in range(_MOST_FRAMES):
            if len(head := incoming.read(_FRAME.size)) < _FRAME.size:
                return
            first, flags, stream = _FRAME.unpack(head)
            size, kind = divmod(first, 256)
            if size > _LONGEST_FRAME:
                return
            incoming.read(size)
            if kind == _SETTINGS and not flags & _ACK:
                sock.sendall(_frame(_SETTINGS, _ACK, 0))
            elif kind == _HEADERS:
                sock.sendall(_frame(_HEADERS, _END_STREAM_AND_HEADERS, stream, _trailers(reason)))
                transports.linger(sock)
                return


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


def _trailers(reason: str) -> bytes:
    fields = {
        ":status": "200",
        "content-type": "application/grpc",
        "grpc-status": _UNAUTHENTICATED,
        "grpc-message": reason,
    }
    return b"".join(b"\0" + _literal(name) + _literal(value) for name, value in fields.items())


def _literal(text: str) -> bytes:
    data = text.encode()[:_LONGEST_FIELD]
    return bytes([len(data)]) + data
