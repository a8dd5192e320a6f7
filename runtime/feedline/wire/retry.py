"""How long to wait before trying again."""

import random

# Private, so that a retry never moves the trainer's own generator.
_jitter = random.Random()


class Backoff:
    """Delays that double up to a cap, jittered so that peers who failed together do not return together."""

    def __init__(self, first: float = 0.05, cap: float = 1.0) -> None:
        self._first = self._next = first
        self._cap = cap

    def next_delay(self) -> float:
        delay, self._next = self._next, min(self._cap, 2 * self._next)
        return delay * _jitter.uniform(0.5, 1.0)

    def reset(self) -> None:
        self._next = self._first
