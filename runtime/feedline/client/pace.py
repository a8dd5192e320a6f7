"""How fast a reader's peers go together, and which of them fall behind."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

from feedline.client.peers import MIN_PATIENCE_SECONDS, Peer

# Past this many times the usual peer's time, a peer's queue takes longer than the reader's window lasts.
_SLOW = 1.4
# A peer that was frozen seems slower than it is, and must not be sent so far ahead that it idles for long.
_SLOWEST = 32
# A slow peer that can only hold the others up is given a step once in this many of its own.
_REST_IN_STEPS = 32


class Pace:
    def __init__(self, peers: Iterable[Peer[Any]], parallelism: int) -> None:
        """At most `parallelism` of the peers are at work at once."""
        self._times = [peer.seconds_per_step for peer in peers if peer.seconds_per_step]
        self._usual = statistics.median_low(self._times or [math.inf])
        self._parallelism = parallelism

    def is_slow(self, peer: Peer[Any]) -> bool:
        return (peer.seconds_per_step or 0) > _SLOW * self._usual

    def lead(self, peer: Peer[Any], steps: int) -> int:
        """How many steps all get through while a slow peer computes `steps`."""
        rate = sum(1 / max(self._usual, seconds) for seconds in self._times)
        return math.ceil(
            steps * self._step_seconds(peer) * rate * min(1, self._parallelism / len(self._times))
        )

    def deserves_a_try(self, peer: Peer[Any], now: float) -> bool:
        """Whether it is time to see if a slow peer has recovered."""
        return not peer.requests and now - peer.heard > _REST_IN_STEPS * self._step_seconds(peer)

    def _step_seconds(self, peer: Peer[Any]) -> float:
        return min(peer.seconds_per_step or 0, max(_SLOWEST * self._usual, MIN_PATIENCE_SECONDS))
