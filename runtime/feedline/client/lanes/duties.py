"""Who runs which lane for a reader, and what has been asked of them."""

from dataclasses import dataclass, field

from feedline.client.lanes.loom import PROBED_STEPS, Loom, Strand
from feedline.client.peers import Peer, Request
from feedline.pipeline.plan import Position


@dataclass(eq=False)
class Duty:
    """One lane of one epoch. With no `strand` it is another rank's, which is run only for news."""

    loom: Loom
    lane: int
    strand: Strand | None
    requests: list["LaneRequest"] = field(default_factory=list)
    home: "Peer[LaneRequest] | None" = None
    open_at: "Peer[LaneRequest] | None" = None
    run_steps: int = 1
    settles_at: float = 0.0
    losses: int = 0
    suspect_until: int = 0  # the step at which a run that lost its peer would have ended
    crashes: int = 0

    @property
    def received(self) -> int:
        return self.strand.received if self.strand else self.loom.step + PROBED_STEPS

    @property
    def asked(self) -> int:
        return self.requests[-1].end if self.requests else self.received

    @property
    def wanted(self) -> bool:
        return not self.loom.over and (self.strand is None or self.strand.wants_more)


@dataclass(eq=False, kw_only=True)
class LaneRequest(Request):
    peer: "Peer[LaneRequest]"
    duty: Duty
    next: int
    end: int

    @property
    def useful(self) -> bool:
        return self.duty.wanted and self in self.duty.requests

    @property
    def due(self) -> Position:
        return Position(self.start.epoch, self.next * self.duty.loom.plan.batch)


LanePeer = Peer[LaneRequest]
