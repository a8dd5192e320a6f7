"""What Python's own TLS sockets can carry, with no loader in the way."""

import itertools
import multiprocessing
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import trustme

from benchmarks.workloads import ready_steps

_HOST = "127.0.0.1"


def write_certificates(folder: Path) -> None:
    authority = trustme.CA()
    certificate = authority.issue_cert(_HOST)
    authority.cert_pem.write_to_path(str(folder / "ca.crt"))
    certificate.cert_chain_pems[0].write_to_path(str(folder / "tls.crt"))
    certificate.private_key_pem.write_to_path(str(folder / "tls.key"))


@contextmanager
def stream(tls_dir: str, row_bytes: int, rows_per_step: int) -> Iterator[Iterator[np.ndarray]]:
    """Another process sends each step with one call, and it is read into one buffer."""
    context = ssl.create_default_context(cafile=f"{tls_dir}/ca.crt")
    with socket.create_server((_HOST, 0)) as listener:
        arguments = (listener.getsockname(), tls_dir, row_bytes, rows_per_step)
        sender = multiprocessing.get_context("spawn").Process(target=_send, args=arguments, daemon=True)
        sender.start()
        connection = context.wrap_socket(listener.accept()[0], server_hostname=_HOST)
    buffer = np.empty(row_bytes * rows_per_step, np.uint8)

    def messages() -> Iterator[np.ndarray]:
        while True:
            view = buffer.data
            while view:
                if not (count := connection.recv_into(view)):
                    return
                view = view[count:]
            yield buffer

    with connection:
        yield messages()
    sender.join()


def _send(address: tuple[str, int], tls_dir: str, row_bytes: int, rows_per_step: int) -> None:
    steps = ready_steps(row_bytes, rows_per_step)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{tls_dir}/tls.crt", f"{tls_dir}/tls.key")
    with (
        context.wrap_socket(socket.create_connection(address), server_side=True) as connection,
        suppress(OSError),
    ):
        for step in itertools.cycle(steps):
            connection.sendall(step.data)
