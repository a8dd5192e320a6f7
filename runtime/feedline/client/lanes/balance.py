"""Moves lanes from peers that have more than their share. Each move costs a replay, so it makes few."""

import statistics
from collections import Counter

from feedline.client.lanes.duties import Duty, LanePeer

Loads = Counter[LanePeer | None]
"""How many lanes each peer has."""

# A lane that is slow by itself makes every peer look slow in turn.
_SETTLE_SECONDS = 10.0
_SPEED_MEMORY_SECONDS = 30.0


def balance(duties: list[Duty], peers: list[LanePeer], loads: Loads, now: float) -> None:
    costs = _relative_costs(peers, now)
    for _ in duties:
        busiest = max(peers, key=lambda peer: loads[peer] * costs[peer])
        idlest = min(peers, key=lambda peer: (loads[peer] + 1) * costs[peer])
        if (loads[idlest] + 1) * costs[idlest] >= loads[busiest] * costs[busiest]:
            return
        for_speed = loads[idlest] + 1 >= loads[busiest]
        movable = (each for each in duties if each.home is busiest and each.settles_at <= now)
        if (duty := next(movable, None)) is None:
            return
        duty.home, duty.settles_at = idlest, now + _SETTLE_SECONDS * for_speed
        loads[busiest] -= 1
        loads[idlest] += 1


def _relative_costs(peers: list[LanePeer], now: float) -> dict[LanePeer, float]:
    """1 for all but the plainly slow, so that noise moves no lane."""
    timed = {
        peer: peer.seconds_per_step
        for peer in peers
        if peer.seconds_per_step and now - peer.heard < _SPEED_MEMORY_SECONDS
    }
    usual = statistics.median_low(timed.values()) if timed else 1.0
    return {peer: ratio if (ratio := timed.get(peer, usual) / usual) > 2 else 1.0 for peer in peers}
