"""A server's plain, read-only HTTP port, for probes and figures."""

import io
import logging
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

from feedline.wire import transports
from feedline.wire.address import Address
from feedline.wire.lobby import Lobby, interrupt

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
MAX_REQUEST_BYTES = 32 << 10


class Reply(NamedTuple):
    status: int
    body: str
    content_type: str = "text/plain; charset=utf-8"


Page = Callable[[], Reply]


class HttpServer(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, address: Address, pages: Mapping[str, Page]) -> None:
        super().__init__(address, _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = transports.listen_tcp(address)
        self.pages = pages
        self.callers = Lobby(MAX_CONNECTIONS)
        log.info("HTTP on %s", Address(*self.socket.getsockname()[:2]))
        threading.Thread(target=self.serve_forever, args=(0.1,), name="feedline-http", daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("an HTTP request from %s failed", client_address, exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer

    def handle(self) -> None:
        with self.server.callers.holding(lambda: interrupt(self.connection)):
            head = self._read_head()
            self.rfile.close()
            if head:
                self.rfile = io.BytesIO(head)
                self.handle_one_request()

    def _read_head(self) -> bytes | None:
        """None if it is cut short or too long. The library alone would take 6 MiB of it."""
        head = bytearray()
        while (line := self.rfile.readline(MAX_REQUEST_BYTES - len(head))).endswith(b"\n"):
            head += line
            if not line.strip():
                return bytes(head)
        return None

    def do_GET(self) -> None:
        pages = self.server.pages
        page = pages.get(self.path.partition("?")[0])
        reply = page() if page else Reply(404, f"this port serves {', '.join(pages)}\n")
        body = reply.body.encode()
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and would drown the log."""
