"""Work that a call to next() makes due, and that the trainer need not wait for."""

import queue
import threading
import time
from collections.abc import Callable

# The trainer gets to launch its step before we compete for the GIL, while its accelerator is still idle.
_HEAD_START_SECONDS = 0.001


class Errand(threading.Thread):
    """Runs `task` soon after each `kick`. Both that and `stop` take no lock."""

    def __init__(self, name: str, task: Callable[[], None], urgent: bool = False) -> None:
        super().__init__(name=f"feedline-{name}", daemon=True)
        self._task = task
        self._delay = 0.0 if urgent else _HEAD_START_SECONDS
        self._kicks: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.start()

    def kick(self) -> None:
        if self._kicks.empty():
            self._kicks.put(True)

    def stop(self) -> None:
        self._kicks.put(False)

    def run(self) -> None:
        while self._kicks.get():
            time.sleep(self._delay)
            self._task()
