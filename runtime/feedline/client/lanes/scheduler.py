"""Decides which worker runs which lane. There is no I/O, clock or thread here.

A lane stays with one peer, where it is open, since moving it costs a replay. It moves when that peer is lost,
draining or silent, or has more than its share. Of two peers that were asked, the first to answer keeps it.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

from feedline.client.lanes.balance import Loads, balance, seating
from feedline.client.lanes.book import Book
from feedline.client.lanes.duties import Duty, LanePeer, LaneRequest
from feedline.client.lanes.loom import Loom
from feedline.client.lanes.weft import Weft
from feedline.client.peers import (
    CRASHES_BEFORE_ERROR,
    LOSSES_BEFORE_ISOLATION,
    MAX_RUN_STEPS,
    RUN_SECONDS,
    Key,
    Pool,
    blend,
)
from feedline.errors import FeedlineError, ProtocolError
from feedline.pipeline.block import BLOCK_BYTES
from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.streams.lane_run import LaneStart
from feedline.wire.delivery import Chunk, Delivery

NEWS_PATIENCE_SECONDS = 2.0

_REQUESTS_PER_PEER = 4
_REQUESTS_PER_LANE = 2
_RUNS_AHEAD = 4
# A lane pauses to refill its shuffle window, and that must not reach the trainer.
_LEAST_STEPS_AHEAD = 16
# No step is whole until each lane has had its turn, so long runs at once would starve the trainer.
_RUN_GROWTH = 3
_BALANCE_SECONDS = 0.25


@dataclass(eq=False)
class Cut:
    """Steps in their place in the order. Whoever takes the `weft` sets `outcomes`, later."""

    weft: Weft | None
    nbytes: int = 0
    outcomes: deque[Chunk | FeedlineError] = field(default_factory=deque)


class LaneScheduler(Pool[Key, LaneRequest]):
    def __init__(self, byte_budget: int, book: Book, lanes: int) -> None:
        super().__init__(byte_budget)
        self._book, self._lanes = book, lanes
        self._looms: list[Loom] = []  # the trainer's epoch, and perhaps the next
        self._duties: list[Duty] = []
        self._cuts: deque[Cut] = deque()
        self._taken = 0  # the trainer's step
        self._block_bytes: float | None = None
        self._balanced_at = 0.0
        self._starved: tuple[int, float] | None = None  # the step that waits for news, and since when
        self._last_step_id = 0
        self.probing = False

    # --- The trainer

    def restart(self, plan: Plan, position: Position) -> None:
        self.abandon()
        self._begin(plan, position)
        self._taken = self._looms[0].step

    def abandon(self) -> None:
        for loom in self._looms:
            loom.over = True
        self._looms, self._duties, self._starved = [], [], None
        self._cuts.clear()
        self.buffered_bytes = 0

    @property
    def may_cut(self) -> bool:
        """False if `cut` would surely find nothing. It is far cheaper."""
        return any(not loom.stuck for loom in [loom for loom in self._looms if not loom.over][:1])

    def cut(self) -> Cut | None:
        """The next steps whose blocks are all here. They are to be woven before `take` gives them."""
        loom = next((loom for loom in self._looms if not loom.over), None)
        room = max(0, self._horizon(loom, _RUNS_AHEAD * MAX_RUN_STEPS) - loom.step) if loom else 0
        found = loom.cut(room) if loom else None
        if found is None:
            return None
        if isinstance(found, FeedlineError):
            for later in self._looms:
                later.over = True
            self._cuts.append(Cut(None, outcomes=deque([found])))
        else:
            self._cuts.append(Cut(found, found.nbytes))
        self.buffered_bytes += self._cuts[-1].nbytes
        return self._cuts[-1]

    def take(self) -> Chunk | FeedlineError | None:
        if not (self._cuts and self._cuts[0].outcomes):
            return None
        answer = self._cuts[0].outcomes.popleft()
        if not self._cuts[0].outcomes:
            self.buffered_bytes -= self._cuts.popleft().nbytes
        if isinstance(answer, Chunk):
            answer.step_id = self._last_step_id
            self._taken += len(answer.data)
            if answer.ends_epoch:
                if len(self._looms) == 1:
                    self._begin(self._looms[0].plan, Position(self._looms[0].epoch + 1, 0))
                del self._looms[0]
                self._taken, self._starved, self.probing = 0, None, False
        return answer

    @property
    def parallelism(self) -> int:
        return min(len(self._peers), self._lanes)

    @property
    def starving(self) -> bool:
        """Whether the next steps wait for news of other ranks' lanes."""
        return any(loom.unknown_lanes() for loom in self._looms[:1] if not loom.over)

    # --- Peers

    def lose(self, key: Key) -> None:
        peer = self._peers.pop(key, None)
        if peer is None:
            return
        peer.draining = True
        # A process answers in order, so the first request is the only suspect.
        if peer.requests and (first := peer.requests[0]).useful:
            duty = first.duty
            duty.losses, duty.crashes = duty.losses + 1, duty.crashes + first.started
            duty.suspect_until = max(duty.suspect_until, first.end)
            if duty.crashes >= CRASHES_BEFORE_ERROR:
                duty.loom.fail(duty.lane, self._crash_error(duty.loom.plan, first.due, duty.lane))
        for request in peer.requests:
            request.duty.requests = [each for each in request.duty.requests if each.peer is not peer]

    def answer(self, key: Key, step_id: int, delivery: Delivery, last: bool, now: float) -> None:
        request, steps = self._answered_request(key, step_id), delivery.steps
        peer, duty = request.peer, request.duty
        if steps > request.end - request.next:
            raise ProtocolError(f"the worker sent {steps} steps where {request.end - request.next} were due")
        gap, peer.heard = now - peer.heard, now
        request.next += steps
        if request.useful:
            if steps or last:
                self._settle(request, delivery, gap, now)
            duty.loom.add(duty.lane, delivery.blocks, delivery.news, delivery.nbytes)
            if duty.received >= duty.suspect_until:
                duty.losses = 0
        elif duty.wanted:
            self.late_answers += 1
        if last:
            self._retire(request)

    def fail(self, key: Key, step_id: int, error: FeedlineError, now: float) -> None:
        request = self._answered_request(key, step_id)
        request.peer.heard = now
        if request.useful:
            request.duty.loom.fail(request.duty.lane, error)
        self._retire(request)

    def _settle(self, request: LaneRequest, delivery: Delivery, gap: float, now: float) -> None:
        peer, duty = request.peer, request.duty
        if any(each.peer is not peer for each in duty.requests):
            duty.requests, duty.home = [each for each in duty.requests if each.peer is peer], peer
        duty.crashes, self._last_step_id = 0, request.step_id
        self._usual_gap = blend(self._usual_gap or None, gap)
        if delivery.steps:
            # Quick to rise and slow to fall, as the budget depends on it.
            self._block_bytes = max(delivery.nbytes / delivery.steps, 0.98 * (self._block_bytes or 1))
            # A first answer includes the replay, which says nothing about the peer.
            if duty.open_at is peer:
                peer.seconds_per_step = blend(peer.seconds_per_step, gap / delivery.steps)
            by_time = int(RUN_SECONDS * delivery.steps / max(gap, 1e-9))
            duty.run_steps = max(1, min(by_time, _RUN_GROWTH * duty.run_steps, MAX_RUN_STEPS))
        duty.open_at = peer

    def _retire(self, request: LaneRequest) -> None:
        request.peer.requests.popleft()
        duty = request.duty
        if request in duty.requests:
            duty.requests.remove(request)
            # After a run that was cut short, the next one would leave a gap.
            if request.next < request.end:
                duty.requests = [each for each in duty.requests if each.peer is not request.peer]

    # --- Decisions

    def assign(self, now: float) -> list[tuple[Key, LaneRequest]]:
        keys = {peer: key for key, peer in self._peers.items() if not peer.draining}
        healthy = [peer for peer in keys if not (peer.requests and self._is_overdue(peer, now))]
        room = sum(_REQUESTS_PER_PEER - len(peer.requests) for peer in healthy)
        if not (self._looms and room):
            return []
        self._update_duties(now)
        loads: Loads = Counter(duty.home for duty in self._duties)
        seats = seating(keys)
        if now - self._balanced_at > _BALANCE_SECONDS:
            self._balanced_at = now
            balance(self._duties, seats, healthy, loads, now)
        full = {peer for peer in healthy if len(peer.requests) == _REQUESTS_PER_PEER}
        duties = [duty for duty in self._duties if duty.home not in full]
        asked = []
        for duty in sorted(duties, key=lambda duty: (duty.loom.epoch, duty.received, len(duty.requests))):
            if request := self._consider(duty, seats[duty.lane % len(seats)], healthy, loads, now):
                asked.append((keys[request.peer], request))
                if len(asked) == room:
                    break
        return asked

    def _begin(self, plan: Plan, position: Position) -> None:
        loom = Loom(plan, self._book, position)
        self._looms.append(loom)
        self._duties += [Duty(loom, lane, strand) for lane, strand in loom.strands.items()]

    def _update_duties(self, now: float) -> None:
        loom = self._looms[0]
        self._duties = [duty for duty in self._duties if duty.wanted and (duty.strand or duty.requests)]
        if any(duty.loom is loom and duty.strand for duty in self._duties):
            return
        # Reading into the next epoch hides the gap between two loops.
        if len(self._looms) == 1 and all(strand.closing for strand in loom.strands.values()):
            self._begin(loom.plan, Position(loom.epoch + 1, 0))
        unknown = [] if loom.over or self._taken < loom.step else loom.unknown_lanes()
        if not unknown:
            self._starved = None
        elif self._starved is None or self._starved[0] != loom.step:
            self._starved = loom.step, now
        if self._starved and now - self._starved[1] >= NEWS_PATIENCE_SECONDS * (not self.probing):
            self.probing = True
            busy = {duty.lane for duty in self._duties if duty.loom is loom}
            self._duties += [Duty(loom, lane, None) for lane in unknown if lane not in busy]

    def _consider(
        self,
        duty: Duty,
        seat: LanePeer,
        healthy: list[LanePeer],
        loads: Loads,
        now: float,
    ) -> LaneRequest | None:
        holders = {request.peer for request in duty.requests}
        takeover = bool(holders) and all(self._is_overdue(peer, now, len(holders)) for peer in holders)
        isolate = duty.losses >= LOSSES_BEFORE_ISOLATION
        start = duty.received if takeover else duty.asked
        steps = 0 if duty.strand is None else 1 if isolate else self._run_length(duty)
        if not takeover:
            in_line = duty.strand and not isolate and holders == {duty.home} and duty.open_at is duty.home
            if holders and not (in_line and len(duty.requests) < _REQUESTS_PER_LANE):
                return None
            if duty.strand and start + steps > self._horizon(duty.loom, _RUNS_AHEAD * steps):
                return None
        peer = duty.home
        if takeover or peer is None or peer not in healthy:
            # For a second copy, another worker's peer, since workers freeze whole.
            suspects = {each.worker for each in holders}
            peer = min(healthy, key=lambda each: (each.worker in suspects, loads[each], each is not seat))
            if holders and not takeover:
                return None
        if len(peer.requests) >= _REQUESTS_PER_PEER:
            return None
        loads[duty.home] -= 1
        loads[peer] += 1
        duty.home = peer
        self.retried_runs += takeover or bool(duty.losses)
        plan, epoch = duty.loom.plan, duty.loom.epoch
        request = LaneRequest(
            step_id=self._step_ids.take(),
            start=Position(epoch, start * plan.batch),
            steps=steps,
            isolate=isolate,
            lane=LaneStart(duty.lane, self._book.cursor(epoch, duty.lane, start * plan.lane_rows)),
            peer=peer,
            duty=duty,
            next=start,
            end=start + steps,
        )
        peer.enqueue(request, now)
        duty.requests.append(request)
        return request

    def _run_length(self, duty: Duty) -> int:
        most_bytes = min(BLOCK_BYTES, self._byte_budget / _RUNS_AHEAD / self._lanes)
        return max(1, min(duty.run_steps, int(most_bytes / (self._block_bytes or most_bytes))))

    def _horizon(self, loom: Loom, steps_ahead: int) -> int:
        """The step of `loom` up to which there is room to fetch."""
        # Until an answer shows how large a block is, the byte budget cannot protect us.
        room = int(self._byte_budget / self._lanes / self._block_bytes) if self._block_bytes else 1
        ahead = max(1, min(room, max(steps_ahead, _LEAST_STEPS_AHEAD)))
        first = self._looms[0]
        if loom is first:
            return self._taken + ahead
        return ahead - max(0, self._book.extent(first.plan, first.epoch).steps - self._taken)
