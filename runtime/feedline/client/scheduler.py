"""Decides which worker computes which of an indexed pipeline's steps, and puts the answers in order.

There is no I/O, clock or thread here: events come in with their time, and requests come out. A run is asked
of one peer at a time unless that peer goes quiet. Since any peer computes the same bytes, asking twice is
always safe. A slow peer is asked for steps further ahead, so that the others never wait for it.
"""

import math
from collections import deque
from collections.abc import Iterable

from feedline.client.pace import Pace
from feedline.client.peers import (
    CRASHES_BEFORE_ERROR,
    LOSSES_BEFORE_ISOLATION,
    MAX_RUN_STEPS,
    RUN_SECONDS,
    Key,
    Peer,
    Pool,
    blend,
)
from feedline.client.runs import Frontier, Run, RunRequest
from feedline.errors import FeedlineError, ProtocolError
from feedline.pipeline.block import BLOCK_BYTES
from feedline.pipeline.plan import Plan, Position
from feedline.wire.delivery import Chunk

REQUESTS_IN_FLIGHT = 3
RUNS_AHEAD_PER_PEER = REQUESTS_IN_FLIGHT + 1

# Until an answer shows how large a step is, the byte budget cannot protect us.
_BLIND_RUNS = 8


class Scheduler(Pool[Key, RunRequest]):
    def __init__(self, byte_budget: int) -> None:
        super().__init__(byte_budget)
        self._window: deque[Run] = deque()
        self._plan: Plan
        self._frontier: Frontier | None = None
        self._step_bytes: float | None = None

    # --- The trainer

    def restart(self, plan: Plan, position: Position) -> None:
        self.abandon()
        self._plan, self._frontier = plan, Frontier(plan, position)

    def abandon(self) -> None:
        for run in self._runs():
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
        assert self._frontier
        self._frontier.reading_epoch = run.start.epoch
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

        if not run.answers and self._window and run is self._window[0] and len(self._peers) > 1:
            peer.holds_up = True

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
            peer.holds_up = True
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
        if (frontier := self._frontier) is None:
            return []
        committed = self.buffered_bytes + (self._step_bytes or 0) * sum(
            request.end - request.next for run in self._runs() for request in run.requests
        )
        if committed >= self._byte_budget and self._window and self._window[0].answers:
            return []
        asked: list[tuple[Key, RunRequest]] = []
        free, pace = self._free_peers(now), None
        uncovered = (run for run in list(self._window) if run.wanted and self._needs_peer(run, now))
        while free:
            run = next(uncovered, None)
            # What the trainer is waiting for goes ahead whatever the budget says.
            urgent = not self._window or (run is self._window[0] and not run.answers)
            if (committed >= self._byte_budget and not urgent) or not (run or self._has_room()):
                break
            if (key := self._choose(free, run)) is None:
                break
            peer = self._peers[key]
            if not run and peer.holds_up:
                pace = pace or self._pace(now)
                peer.holds_up = pace.is_slow(peer)
            if not run and pace and peer.holds_up:
                if not (run := self._run_for_slow(frontier, peer, pace, now)):
                    del free[key]
                    continue
            elif not (run := run or self._next_run(frontier, peer)):
                break
            request = self._ask(peer, run, now)
            asked.append((key, request))
            committed += (self._step_bytes or 0) * request.steps
            if request.isolate or len(peer.requests) >= free[key]:
                del free[key]
        return asked

    def _free_peers(self, now: float) -> dict[Key, int]:
        """The peers that can take a request, and how many each may have in all."""
        best = min((p.seconds_per_step for p in self._peers.values() if p.seconds_per_step), default=0.0)
        free = {}
        for key, peer in self._peers.items():
            depth = _queue_depth(peer, best)
            blocked = peer.requests and (peer.requests[0].isolate or self._is_overdue(peer, now))
            if len(peer.requests) < depth and not blocked and not peer.draining:
                free[key] = depth
        return free

    def _needs_peer(self, run: Run, now: float) -> bool:
        holders = [request.peer for request in run.requests if request.useful]
        return all(self._is_overdue(peer, now, len(holders)) for peer in holders)

    def _choose(self, free: dict[Key, int], run: Run | None) -> Key | None:
        """The least busy peer, and for a second copy one of another worker, since workers freeze whole."""
        suspects = {request.peer.worker for request in run.requests} if run else set()
        alone = run is not None and run.losses >= LOSSES_BEFORE_ISOLATION

        def preference(key: Key) -> tuple[bool, int, int]:
            peer = self._peers[key]
            return peer.worker in suspects, len(peer.requests), peer.last_step_id

        candidates = (key for key in free if not (alone and self._peers[key].requests))
        return min(candidates, key=preference, default=None)

    def _has_room(self) -> bool:
        room = RUNS_AHEAD_PER_PEER * len(self._peers) if self._step_bytes else _BLIND_RUNS
        return len(self._window) < room

    def _next_run(self, frontier: Frontier, peer: Peer[RunRequest]) -> Run | None:
        if run := frontier.cut(self._run_length(peer)):
            self._window.append(run)
            while early := frontier.reached():
                self._window.append(early)
        return run

    def _pace(self, now: float) -> Pace:
        peers = self._peers.values()
        working = [p for p in peers if not (p.draining or (p.requests and self._is_overdue(p, now)))]
        return Pace(working, self.parallelism)

    def _run_for_slow(self, frontier: Frontier, peer: Peer[RunRequest], pace: Pace, now: float) -> Run | None:
        """One that the others will reach just as it is done."""
        early_bytes = sum(early.run.steps for early in frontier.early) * (self._step_bytes or 0)
        unreached = sum(early.peer is peer for early in frontier.early) - len(peer.requests)
        if unreached > 1 or early_bytes >= self._byte_budget / 2:
            return None
        steps = self._run_length(peer)
        owed = steps + sum(request.end - request.next for request in peer.requests)
        if run := frontier.cut_early(steps, pace.lead(peer, owed), peer):
            return run
        # The epochs are too short for that.
        return self._next_run(frontier, peer) if pace.deserves_a_try(peer, now) else None

    def _run_length(self, peer: Peer[RunRequest]) -> int:
        """Enough steps to spread a request's cost, and few enough that losing them costs little."""
        if peer.seconds_per_step is None or self._step_bytes is None:
            return 1
        by_size = round(min(BLOCK_BYTES, self._byte_budget / RUNS_AHEAD_PER_PEER) / self._step_bytes)
        by_time = int(RUN_SECONDS / max(peer.seconds_per_step, 1e-9))
        return max(1, min(by_size, by_time, MAX_RUN_STEPS))

    def _ask(self, peer: Peer[RunRequest], run: Run, now: float) -> RunRequest:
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

    def _runs(self) -> Iterable[Run]:
        if self._frontier and self._frontier.early:
            return [*self._window, *(early.run for early in self._frontier.early)]
        return self._window

    def _retire(self, request: RunRequest) -> None:
        request.peer.requests.popleft()
        request.run.requests.discard(request)

    def _end_with(self, run: Run, error: FeedlineError) -> None:
        run.answers.append(error)
        run.received = run.steps


def _queue_depth(peer: Peer[RunRequest], best_seconds_per_step: float) -> int:
    """A long queue at a slow or untried peer would only hold up the steps behind it.

    But one may seem slow for having been in another job's long step. With no request waiting there, it would
    begin another such step after each answer, and seem slow for ever.
    """
    if peer.seconds_per_step is None:
        return 1
    return REQUESTS_IN_FLIGHT if peer.seconds_per_step <= 4 * best_seconds_per_step else 2
