"""Decides which worker computes which steps, and puts the answers in order.

There is no I/O, clock or thread here: events come in with their time, and requests come out. A *peer* is one
connection to one process of a worker. A *run* is some consecutive steps, asked of one peer at a time unless
that peer goes quiet. Since any peer computes the same bytes, asking twice is always safe.
"""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from feedline.errors import FeedlineError, ProtocolError, WorkerCrashError
from feedline.pipeline.executor import BLOCK_BYTES, Counter
from feedline.pipeline.plan import Plan, Position
from feedline.wire.layout import Chunk

REQUESTS_IN_FLIGHT = 3
RUNS_AHEAD_PER_PEER = REQUESTS_IN_FLIGHT + 1
RUN_SECONDS = 0.05
MAX_RUN_STEPS = 4096
MIN_PATIENCE_SECONDS = 1.0
LOSSES_BEFORE_ISOLATION = 2
CRASHES_BEFORE_ERROR = 3

# Until an answer shows how large a step is, the byte budget cannot protect us.
_BLIND_RUNS = 8
_PATIENCE_IN_GAPS = 4

Key = TypeVar("Key", bound=Hashable)


@dataclass(eq=False)
class _Run:
    start: Position
    steps: int
    received: int = 0
    answers: deque[Chunk | FeedlineError] = field(default_factory=deque)
    requests: set["Request"] = field(default_factory=set)
    losses: int = 0
    crashes: int = 0
    abandoned: bool = False

    @property
    def wanted(self) -> bool:
        return self.received < self.steps and not self.abandoned


@dataclass(eq=False)
class _Peer:
    worker: str
    heard: float
    requests: deque["Request"] = field(default_factory=deque)
    seconds_per_step: float | None = None
    last_step_id: int = 0
    draining: bool = False


@dataclass(eq=False)
class Request:
    step_id: int
    start: Position
    steps: int
    isolate: bool
    peer: _Peer
    run: _Run
    # The part of the run that is still to come.
    next: int
    end: int
    started: bool = False

    @property
    def useful(self) -> bool:
        return self.run.wanted and self.run.received < self.end


class Scheduler(Generic[Key]):
    def __init__(self, byte_budget: int) -> None:
        self._byte_budget = byte_budget
        self._peers: dict[Key, _Peer] = {}
        self._window: deque[_Run] = deque()
        self._plan: Plan
        self._frontier: Position | None = None  # where the next new run begins
        self._reading_epoch = 0
        self._step_ids = Counter(1)
        self._step_bytes: float | None = None
        self._usual_gap = 0.0  # between two answers of a busy peer
        self.buffered_bytes = 0
        self.retried_runs = 0
        self.late_answers = 0

    # --- The trainer

    def restart(self, plan: Plan, position: Position) -> None:
        """Forget what was fetched, and fetch from `position`."""
        self.abandon()
        self._plan, self._frontier, self._reading_epoch = plan, position, position.epoch

    def abandon(self) -> None:
        """Forget what was fetched, and fetch no more."""
        for run in self._window:
            run.abandoned = True
            run.answers.clear()
        self._window.clear()
        self._frontier = None
        self.buffered_bytes = 0

    def take(self) -> Chunk | FeedlineError | None:
        """The next steps in order, or the error in their place, if either has arrived."""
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
        """How many peers can be at work for us at once."""
        return min(len(self._peers), math.ceil(self._byte_budget / (self._step_bytes or 1)))

    # --- Peers

    def add(self, key: Key, worker: str, now: float) -> None:
        self._peers[key] = _Peer(worker, now)

    def drain(self, key: Key) -> None:
        """Ask this peer for nothing more."""
        if key in self._peers:
            self._peers[key].draining = True

    def drained(self) -> list[Key]:
        """Draining peers that owe nothing that is still needed."""
        return [
            key
            for key, peer in self._peers.items()
            if peer.draining and not any(request.useful for request in peer.requests)
        ]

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
                self._end_with(run, self._crash_error(run))

    def started(self, key: Key, step_id: int) -> None:
        self._answered_request(key, step_id).started = True

    def answer(self, key: Key, step_id: int, chunk: Chunk, last: bool, now: float) -> None:
        request, steps = self._answered_request(key, step_id), len(chunk.data)
        peer, run = request.peer, request.run
        if not 0 < steps <= request.end - request.next:
            raise ProtocolError(f"the worker sent {steps} steps where {request.end - request.next} were due")
        gap, peer.heard = now - peer.heard, now
        peer.seconds_per_step = _blend(peer.seconds_per_step, gap / steps)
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
            self._usual_gap = _blend(self._usual_gap or None, gap)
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

    def assign(self, now: float) -> list[tuple[Key, Request]]:
        """What to ask for now. Call it after every event, and now and then while waiting."""
        if self._frontier is None:
            return []
        asked: list[tuple[Key, Request]] = []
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

    def _is_overdue(self, peer: _Peer, now: float, copies: int = 1) -> bool:
        # Patience doubles with each copy, or one honestly slow step would occupy the whole pool.
        patience = max(MIN_PATIENCE_SECONDS, _PATIENCE_IN_GAPS * self._usual_gap) * (1 << (copies - 1))
        return now - peer.heard > patience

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

    def _new_run(self, peer: _Peer) -> _Run | None:
        start = self._frontier
        assert start is not None
        room = RUNS_AHEAD_PER_PEER * len(self._peers) if self._step_bytes else _BLIND_RUNS
        # Reading into the next epoch hides the gap between two loops. Any further is likely to be wasted.
        too_far = start.epoch > self._reading_epoch + 1 and not self._plan.reading.repeat
        if len(self._window) >= room or too_far:
            return None
        run = _Run(start, min(self._run_length(peer), self._plan.steps_from(start.row)))
        self._frontier = self._plan.after(start, run.steps)
        self._window.append(run)
        return run

    def _run_length(self, peer: _Peer) -> int:
        """Enough steps to spread a request's cost, and few enough that losing them costs little."""
        if peer.seconds_per_step is None or self._step_bytes is None:
            return 1
        by_size = round(min(BLOCK_BYTES, self._byte_budget / RUNS_AHEAD_PER_PEER) / self._step_bytes)
        by_time = int(RUN_SECONDS / max(peer.seconds_per_step, 1e-9))
        return max(1, min(by_size, by_time, MAX_RUN_STEPS))

    def _ask(self, peer: _Peer, run: _Run, now: float) -> Request:
        isolate = run.losses >= LOSSES_BEFORE_ISOLATION
        steps = 1 if isolate else run.steps - run.received
        start = self._plan.after(run.start, run.received)
        request = Request(
            self._step_ids.take(), start, steps, isolate, peer, run, run.received, run.received + steps
        )
        self.retried_runs += bool(run.requests or run.losses)
        if not peer.requests:
            peer.heard = now
        peer.last_step_id = request.step_id
        peer.requests.append(request)
        run.requests.add(request)
        return request

    # --- Bookkeeping

    def due(self, key: Key) -> Position | None:
        """Where this peer's next answer must begin, unless the trainer has since moved."""
        requests = self._peers[key].requests
        if not requests or requests[0].run.abandoned:
            return None
        return self._plan.after(requests[0].run.start, requests[0].next)

    def _answered_request(self, key: Key, step_id: int) -> Request:
        requests = self._peers[key].requests
        if not requests or requests[0].step_id != step_id:
            raise ProtocolError(f"the worker answered step id {step_id}, which was not due")
        return requests[0]

    def _retire(self, request: Request) -> None:
        request.peer.requests.popleft()
        request.run.requests.discard(request)

    def _end_with(self, run: _Run, error: FeedlineError) -> None:
        run.answers.append(error)
        run.received = run.steps

    def _crash_error(self, run: _Run) -> WorkerCrashError:
        plan = self._plan
        position = plan.after(run.start, run.received)
        return WorkerCrashError(
            f"step {plan.step_index(position)} of epoch {position.epoch} (rank {plan.reading.rank} of "
            f"{plan.reading.world_size}, from global row {position.row}) killed the worker's process each of "
            f"the {run.crashes} times that it ran alone; the workers' logs say how they died"
        )


def _blend(average: float | None, value: float) -> float:
    return value if average is None else 0.6 * average + 0.4 * value
