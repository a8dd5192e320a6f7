"""Bounds how many peers may keep a server waiting, and for how long."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

WAIT_SECONDS = 10.0

_WATCH_SECONDS = 0.5


class Lobby:
    """When it is full, the one who came first must go. So silent peers cannot keep out a prompt one.

    The time is for the whole stay, which a socket's timeout is not: each byte renews that.
    """

    def __init__(self, capacity: int, seconds: float = WAIT_SECONDS) -> None:
        self._capacity = capacity
        self._seconds = seconds
        self._lock = threading.Lock()
        self._guests: dict[object, tuple[float, Callable[[], object]]] = {}  # oldest first
        self._watched = False

    @contextmanager
    def holding(self, turn_out: Callable[[], object]) -> Iterator[None]:
        """`turn_out` must end the block's wait. Another thread may call it, but never after the block."""
        guest = object()
        try:
            with self._lock:
                self._guests[guest] = time.monotonic() + self._seconds, turn_out
                self._clear()
                if not self._watched:
                    with suppress(RuntimeError):  # out of threads, so the next guest tries again
                        threading.Thread(target=self._watch, name="feedline-lobby", daemon=True).start()
                        self._watched = True
            yield
        finally:
            with self._lock:
                self._guests.pop(guest, None)

    def _clear(self) -> None:
        while self._guests:
            oldest, (deadline, turn_out) = next(iter(self._guests.items()))
            if len(self._guests) <= self._capacity and time.monotonic() < deadline:
                return
            del self._guests[oldest]
            turn_out()

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._lock:
                self._clear()
                if not self._guests:
                    self._watched = False
                    return


def interrupt(sock: socket.socket) -> None:
    """Make every call on it fail, blocked ones too. Safe from any thread."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
