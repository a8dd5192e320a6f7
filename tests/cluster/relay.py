"""A way to the real API server on which a test can make watches stall."""

import re
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress

import yaml


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream = "127.0.0.1", upstream_port
        self.stalled = None
        """A resource whose watches are accepted, and then deliver nothing."""


class _Connection(socketserver.BaseRequestHandler):
    watched = None

    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.upstream) as upstream:
            threading.Thread(target=self._answer, args=(upstream,), daemon=True).start()
            while data := self.request.recv(65536):
                watch = re.match(rb"GET \S+/(\w+)\?\S*watch=true", data)
                self.watched = watch and watch[1].decode()
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def _answer(self, upstream):
        with suppress(OSError):
            while data := upstream.recv(65536):
                if self.watched and self.watched == self.server.stalled:
                    head, blank_line, _ = data.partition(b"\r\n\r\n")
                    data = head + blank_line if data.startswith(b"HTTP/") else b""
                self.request.sendall(data)


@contextmanager
def relayed(kube, kubeconfig):
    """Writes a kubeconfig that leads through the relay."""
    command = kube.command("proxy", "--address=127.0.0.1", "--port=0")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as proxy:
        try:
            with Relay(int(proxy.stdout.readline().rpartition(":")[2])) as relay:
                threading.Thread(target=relay.serve_forever, daemon=True).start()
                server = "http://{}:{}".format(*relay.server_address)
                config = {
                    "current-context": "relay",
                    "contexts": [{"name": "relay", "context": {"cluster": "relay"}}],
                    "clusters": [{"name": "relay", "cluster": {"server": server}}],
                }
                kubeconfig.write_text(yaml.safe_dump(config))
                try:
                    yield relay
                finally:
                    relay.shutdown()
        finally:
            proxy.kill()
