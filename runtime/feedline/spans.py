"""What a process did and when, kept only while a capture asks for it."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

Details = Mapping[str, str | int]


class Span(NamedTuple):
    row: str
    name: str
    start_ns: int  # by time.monotonic_ns()
    end_ns: int
    details: Details


class Recorder:
    """Keeps the first `capacity` spans, and counts the rest."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self.spans: list[Span] = []
        self.dropped = 0

    @property
    def full(self) -> bool:
        return len(self.spans) >= self._capacity

    def add(self, *spans: Span) -> None:
        with self._lock:
            kept = spans[: self._capacity - len(self.spans)]
            self.spans += kept
            self.dropped += len(spans) - len(kept)


recorder: Recorder | None = None
"""Read it as `spans.recorder`, once for each use: another thread may end the capture."""


_thread = threading.local()


def current_step() -> Details:
    """What spans that this thread causes should say of their step."""
    details: Details = getattr(_thread, "step", {})
    return details


def set_current_step(details: Details) -> None:
    _thread.step = details


@contextmanager
def recording(capacity: int) -> Iterator[Recorder]:
    global recorder
    recorder = ours = Recorder(capacity)
    try:
        yield ours
    finally:
        # A cancelled capture can end after the next one has begun.
        if recorder is ours:
            recorder = None
