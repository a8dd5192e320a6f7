"""What the machine can do with no loader in the way."""

import itertools
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from benchmarks.workloads import ready_steps


@contextmanager
def memcpy(row_bytes: int, rows_per_step: int) -> Iterator[Iterator[np.ndarray]]:
    """Each step copied once, into one buffer."""
    steps = list(ready_steps(row_bytes, rows_per_step))
    buffer = np.empty_like(steps[0])

    def copies() -> Iterator[np.ndarray]:
        for step in itertools.cycle(steps):
            np.copyto(buffer, step)
            yield buffer

    yield copies()


@contextmanager
def raw_tcp(row_bytes: int, rows_per_step: int) -> Iterator[Iterator[np.ndarray]]:
    """Another process sends each step with one call, and one call reads it into one buffer."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = (listener.getsockname(), row_bytes, rows_per_step)
        sender = multiprocessing.get_context("spawn").Process(target=_send, args=arguments, daemon=True)
        sender.start()
        connection, _ = listener.accept()
    buffer = np.empty(row_bytes * rows_per_step, np.uint8)

    def messages() -> Iterator[np.ndarray]:
        view, size = buffer.data, len(buffer)
        while connection.recv_into(view, size, socket.MSG_WAITALL) == size:
            yield buffer

    with connection:
        yield messages()
    sender.join()


def _send(address: tuple[str, int], row_bytes: int, rows_per_step: int) -> None:
    steps = [step.data for step in ready_steps(row_bytes, rows_per_step)]
    with socket.create_connection(address) as connection, suppress(ConnectionError):
        for step in itertools.cycle(steps):
            connection.sendall(step)
