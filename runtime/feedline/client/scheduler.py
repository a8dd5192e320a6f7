"""Decides which worker computes which of an indexed pipeline's steps, and puts the answers in order.

There is no I/O, clock or thread here: events come in with their time, and requests come out. A *run* is some
consecutive steps, asked of one peer at a time unless that peer goes quiet. Since any peer computes the same
bytes, asking twice is always safe.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from feedline.client.peers import (
    CRASHES_BEFORE_ERROR,
    LOSSES_BEFORE_ISOLATION,
    MAX_RUN_STEPS,
    RUN_SECONDS,
    Key,
    Peer,
    Pool,
    Request,
    blend,
)
from feedline.errors import FeedlineError, ProtocolError
from feedline.pipeline.block import BLOCK_BYTES
from feedline.pipeline.plan import Plan, Position
from feedline.wire.delivery import Chunk

REQUESTS_IN_FLIGHT = 3
RUNS_AHEAD_PER_PEER = REQUESTS_IN_FLIGHT + 1

# Until an answer shows how large a step is, the byte budget cannot protect us.
_BLIND_RUNS = 8


@dataclass(eq=False)
class _Run:
    plan: Plan
    start: Position
    steps: int
    received: int = 0
    answers: deque[Chunk | FeedlineError] = field(default_factory=deque)
    requests: set["RunRequest"] = field(default_factory=set)
    losses: int = 0
    crashes: int = 0
    abandoned: bool = False

    @property
    def wanted(self) -> bool:
        return self.received < self.steps and not self.abandoned


@dataclass(eq=False, kw_only=True)
class RunRequest(Request):
    peer: "Peer[RunRequest]"
    run: _Run
    # The part of the run that is still to come.
    next: int
    end: int

    @property
    def useful(self) -> bool:
        return self.run.wanted and self.run.received < self.end

    @property
    def due(self) -> Position:
        return self.run.plan.after(self.run.start, self.next)


class Scheduler(Pool[Key, RunRequest]):
    def __init__(self, byte_budget: int) -> None:
        super().__init__(byte_budget)
        self._window: deque[_Run] = deque()
        self._plan: Plan
        self._frontier: Position | None = None  # where the next new run begins
        self._reading_epoch = 0
        self._step_bytes: float | None = None

    # --- The trainer

    def restart(self, plan: Plan, position: Position) -> None:
        self.abandon()
        self._plan, self._frontier, self._reading_epoch = plan, position, position.epoch

    def abandon(self) -> None:
        for run in self._window:
            run.abandoned = True
            run.answers.clear()
        self._window.clear()
        self._frontier = None
        self.buffered_bytes = 0

    def take(self) -> Chunk | FeedlineError | None:
        if not self._window or not (run := self._window[0]).answers:
            return None
        answer = run.answers.popleft()
        if not run.answers and not run.wanted:
            self._window.popleft()
        if isinstance(answer, Chunk):
            self.buffered_bytes -= answer.nbytes
        self._reading_epoch = run.start.epoch
        return answer

    @property
    def parallelism(self) -> int:
        return min(len(self._peers), math.ceil(self._byte_budget / (self._step_bytes or 1)))

    # --- Peers

    def lose(self, key: Key) -> None:
        peer = self._peers.pop(key, None)
        if peer is None or not peer.requests:
            return
        for request in peer.requests:
            request.run.requests.discard(request)
        # A process answers in order, so the first request is the only suspect.
        first = peer.requests[0]
        if first.useful:
            run = first.run
            run.losses += 1
            run.crashes += first.started
            if run.crashes >= CRASHES_BEFORE_ERROR:
                self._end_with(run, self._crash_error(run.plan, run.plan.after(run.start, run.received)))

    def answer(self, key: Key, step_id: int, chunk: Chunk, last: bool, now: float) -> None:
        request, steps = self._answered_request(key, step_id), len(chunk.data)
        peer, run = request.peer, request.run
        if not 0 < steps <= request.end - request.next:
            raise ProtocolError(f"the worker sent {steps} steps where {request.end - request.next} were due")
        gap, peer.heard = now - peer.heard, now
        peer.seconds_per_step = blend(peer.seconds_per_step, gap / steps)
        # Quick to rise and slow to fall, as the budget depends on it.
        self._step_bytes = max(chunk.nbytes / steps, 0.9 * (self._step_bytes or 1))

        chunk.step_id = step_id
        already_had = run.received - request.next
        request.next += steps
        if run.wanted and request.next > run.received:
            run.answers.append(chunk.without_first(already_had) if already_had else chunk)
            run.received, run.crashes = request.next, 0
            self.buffered_bytes += chunk.nbytes
            # Not from late duplicates: one thawed worker would make us patient with all.
            self._usual_gap = blend(self._usual_gap or None, gap)
        elif not run.abandoned:
            self.late_answers += 1
        if last:
            self._retire(request)

    def fail(self, key: Key, step_id: int, error: FeedlineError, now: float) -> None:
        request = self._answered_request(key, step_id)
        request.peer.heard = now
        if request.run.wanted and request.next == request.run.received:
            self._end_with(request.run, error)
        self._retire(request)

    # --- Decisions

    def assign(self, now: float) -> list[tuple[Key, RunRequest]]:
        if self._frontier is None:
            return []
        asked: list[tuple[Key, RunRequest]] = []
        free = self._free_peers(now)
        committed = self.buffered_bytes + (self._step_bytes or 0) * sum(
            request.end - request.next for run in self._window for request in run.requests
        )
        uncovered = (run for run in list(self._window) if run.wanted and self._needs_peer(run, now))
        while free:
            run = next(uncovered, None)
            # What the trainer is waiting for goes ahead whatever the budget says.
            urgent = not self._window or (run is self._window[0] and not run.answers)
            if committed >= self._byte_budget and not urgent:
                break
            key = self._choose(free, run)
            if key is None or not (run := run or self._new_run(self._peers[key])):
                break
            request = self._ask(self._peers[key], run, now)
            asked.append((key, request))
            committed += (self._step_bytes or 0) * request.steps
            if request.isolate or len(request.peer.requests) >= free[key]:
                del free[key]
        return asked

    def _free_peers(self, now: float) -> dict[Key, int]:
        """The peers that can take a request, and how many each may have in all."""
        best = min((p.seconds_per_step for p in self._peers.values() if p.seconds_per_step), default=0.0)
        free = {}
        for key, peer in self._peers.items():
            # A queue at a slow or untried peer would only hold up the steps behind it.
            trusted = peer.seconds_per_step is not None and peer.seconds_per_step <= 4 * best
            depth = REQUESTS_IN_FLIGHT if trusted else 1
            blocked = peer.requests and (peer.requests[0].isolate or self._is_overdue(peer, now))
            if len(peer.requests) < depth and not blocked and not peer.draining:
                free[key] = depth
        return free

    def _needs_peer(self, run: _Run, now: float) -> bool:
        holders = [request.peer for request in run.requests if request.useful]
        return all(self._is_overdue(peer, now, len(holders)) for peer in holders)

    def _choose(self, free: dict[Key, int], run: _Run | None) -> Key | None:
        """The least busy peer, and for a second copy one of another worker, since workers freeze whole."""
        suspects = {request.peer.worker for request in run.requests} if run else set()
        alone = run is not None and run.losses >= LOSSES_BEFORE_ISOLATION

        def preference(key: Key) -> tuple[bool, int, int]:
            peer = self._peers[key]
            return peer.worker in suspects, len(peer.requests), peer.last_step_id

        candidates = (key for key in free if not (alone and self._peers[key].requests))
        return min(candidates, key=preference, default=None)

    def _new_run(self, peer: Peer[RunRequest]) -> _Run | None:
        start = self._frontier
        assert start is not None
        room = RUNS_AHEAD_PER_PEER * len(self._peers) if self._step_bytes else _BLIND_RUNS
        # Reading into the next epoch hides the gap between two loops. Any further is likely to be wasted.
        too_far = start.epoch > self._reading_epoch + 1 and not self._plan.reading.repeat
        if len(self._window) >= room or too_far:
            return None
        run = _Run(self._plan, start, min(self._run_length(peer), self._plan.steps_from(start.row)))
        self._frontier = self._plan.after(start, run.steps)
        self._window.append(run)
        return run

    def _run_length(self, peer: Peer[RunRequest]) -> int:
        """Enough steps to spread a request's cost, and few enough that losing them costs little."""
        if peer.seconds_per_step is None or self._step_bytes is None:
            return 1
        by_size = round(min(BLOCK_BYTES, self._byte_budget / RUNS_AHEAD_PER_PEER) / self._step_bytes)
        by_time = int(RUN_SECONDS / max(peer.seconds_per_step, 1e-9))
        return max(1, min(by_size, by_time, MAX_RUN_STEPS))

    def _ask(self, peer: Peer[RunRequest], run: _Run, now: float) -> RunRequest:
        isolate = run.losses >= LOSSES_BEFORE_ISOLATION
        steps = 1 if isolate else run.steps - run.received
        start = self._plan.after(run.start, run.received)
        request = RunRequest(
            step_id=self._step_ids.take(),
            start=start,
            steps=steps,
            isolate=isolate,
            peer=peer,
            run=run,
            next=run.received,
            end=run.received + steps,
        )
        self.retried_runs += bool(run.requests or run.losses)
        peer.enqueue(request, now)
        run.requests.add(request)
        return request

    # --- Bookkeeping

    def _retire(self, request: RunRequest) -> None:
        request.peer.requests.popleft()
        request.run.requests.discard(request)

    def _end_with(self, run: _Run, error: FeedlineError) -> None:
        run.answers.append(error)
        run.received = run.steps
