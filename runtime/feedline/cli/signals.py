"""How a server hears that it is to stop."""

import signal
import threading
from collections.abc import Callable


def on_stop_signals(stop: Callable[[], None]) -> None:
    """`stop` runs in the signal's handler, so it must take no lock."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop())


def stop_event() -> threading.Event:
    """Set by the first such signal."""
    stop = threading.Event()
    # On another thread, since the interrupted one may hold the event's lock.
    on_stop_signals(lambda: threading.Thread(target=stop.set).start())
    return stop
