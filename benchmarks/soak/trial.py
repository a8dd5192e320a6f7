"""What all threads of one run share: the seed, the log, and what has gone wrong."""

import random
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from benchmarks.soak.checker import Violation

T = TypeVar("T")

_POLL_SECONDS = 0.02


class Over(Exception):
    """Unwinds a thread that waits when the run ends."""


class Trial:
    def __init__(self, seed: int, patience: float) -> None:
        """Anything that takes longer than `patience` seconds is a hang."""
        self.seed, self.patience = seed, patience
        self.log: list[str] = []
        self.violations: list[str] = []
        self._began = time.monotonic()
        self._over = threading.Event()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def over(self) -> bool:
        return self._over.is_set()

    def end(self) -> None:
        self._over.set()

    def rng(self, purpose: object) -> random.Random:
        """One for each purpose, so that no draw depends on how threads interleave."""
        return random.Random(f"{self.seed}/{purpose}")

    def note(self, text: str) -> None:
        self.log.append(f"{self.elapsed:7.2f}  {text}")

    @contextmanager
    def reporting(self, subject: str) -> Iterator[None]:
        """Any exception fails the run and ends it, the soak's own included."""
        try:
            yield
        except Over:
            pass
        except Exception as error:
            text = str(error) if isinstance(error, Violation) else f"error: {traceback.format_exc()}"
            if not self.over:
                self.violations.append(f"{text} ({subject})")
                self.note(f"VIOLATION {self.violations[-1]}")
            self.end()

    def sleep(self, seconds: float) -> None:
        if self._over.wait(seconds):
            raise Over

    def within(self, seconds: float, condition: Callable[[], T]) -> T:
        """The first true value of `condition()`, or the last false one."""
        deadline = time.monotonic() + seconds
        while not (value := condition()) and time.monotonic() < deadline:
            self.sleep(_POLL_SECONDS)
        return value

    def expect(self, what: str, condition: Callable[[], object]) -> None:
        if not self.within(self.patience, condition):
            raise Violation(f"hang: waited {self.patience:g} s for {what}")
