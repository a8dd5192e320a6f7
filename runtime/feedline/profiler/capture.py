"""One request to record."""

import threading
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Capture:
    start_ns: int  # by time.monotonic_ns()
    duration_ns: int
    max_events: int
    cancelled: threading.Event

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns

    def seconds_left(self, grace: float = 0.0) -> float:
        """Until `grace` seconds after the capture's end."""
        return max(0.0, (self.end_ns - time.monotonic_ns()) / 1e9 + grace)
