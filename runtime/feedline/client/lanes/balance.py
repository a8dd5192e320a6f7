"""Moves lanes from peers that have more than their share. Each move costs a replay, so it makes few."""

import statistics
from collections import Counter
from collections.abc import Iterable

from feedline.client.lanes.duties import Duty, LanePeer

Loads = Counter[LanePeer | None]
"""How many lanes each peer has."""

# A lane that is slow by itself makes every peer look slow in turn.
_SETTLE_SECONDS = 10.0
_SPEED_MEMORY_SECONDS = 30.0


def seating(peers: Iterable[LanePeer]) -> list[LanePeer]:
    """Lane N's seat is number N, counted round and round.

    All ranks see the same order, so their lanes spread over the pool with no word between them.
    """
    return sorted(peers, key=lambda peer: (peer.worker, peer.process))


def balance(
    duties: list[Duty], seats: list[LanePeer], healthy: list[LanePeer], loads: Loads, now: float
) -> None:
    costs = _relative_costs(healthy, now)

    def move(duty: Duty, peer: LanePeer) -> None:
        loads[duty.home] -= 1
        loads[peer] += 1
        duty.home = peer

    # Our own counts show nothing wrong when each rank has its few lanes on the same few peers.
    for duty in duties:
        seat = seats[duty.lane % len(seats)]
        if duty.home and costs.get(seat) == 1 and not loads[seat] and duty.settles_at <= now:
            move(duty, seat)
    for _ in duties:
        busiest = max(healthy, key=lambda peer: loads[peer] * costs[peer])
        idlest = min(healthy, key=lambda peer: (loads[peer] + 1) * costs[peer])
        movable = (each for each in duties if each.home is busiest and each.settles_at <= now)
        if (loads[idlest] + 1) * costs[idlest] >= loads[busiest] * costs[busiest]:
            return
        if (chosen := next(movable, None)) is None:
            return
        if loads[idlest] + 1 >= loads[busiest]:
            chosen.settles_at = now + _SETTLE_SECONDS
        move(chosen, idlest)


def _relative_costs(peers: list[LanePeer], now: float) -> dict[LanePeer, float]:
    """1 for all but the plainly slow, so that noise moves no lane."""
    timed = {
        peer: peer.seconds_per_step
        for peer in peers
        if peer.seconds_per_step and now - peer.heard < _SPEED_MEMORY_SECONDS
    }
    usual = statistics.median_low(timed.values()) if timed else 1.0
    return {peer: ratio if (ratio := timed.get(peer, usual) / usual) > 2 else 1.0 for peer in peers}
