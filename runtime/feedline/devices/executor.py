"""Runs nodes in order, on the caller's thread or on one of its own."""

import os
import threading
from collections import deque
from typing import Protocol

# The thread ends when it has had nothing to do for this long, so an executor needs no closing.
_IDLE_SECONDS = 2.0


class Node(Protocol):
    def run(self) -> None: ...

    def abort(self, error: BaseException) -> None:
        """Called when the node will not run, or has raised."""


class OrderedExecutor:
    def __init__(self, asynchronous: bool = True) -> None:
        self.asynchronous = asynchronous
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._changed = threading.Condition(threading.Lock())
        self._queue: deque[Node] = deque()
        self._working = False

    def submit(self, node: Node) -> None:
        """A synchronous executor runs the node now, and raises its error."""
        if not self.asynchronous:
            try:
                node.run()
            except BaseException as error:
                node.abort(error)
                raise
            return
        if self._pid != os.getpid():  # a fork has our state, and not our thread
            self._reset()
        with self._changed:
            self._queue.append(node)
            if self._working:
                self._changed.notify()
            else:
                threading.Thread(target=self._work, name="feedline-copy", daemon=True).start()
                self._working = True

    def abort(self, error: BaseException) -> None:
        """Abort every node that has not begun. Later ones run as usual."""
        with self._changed:
            queued, self._queue = self._queue, deque()
        for node in queued:
            node.abort(error)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                self._working = False
                return False
            node = self._queue.popleft()
        try:
            node.run()
        except BaseException as error:
            # Those behind it first: once its own waiters wake, what they submit must not be swept up too.
            self.abort(error)
            node.abort(error)
        return True
