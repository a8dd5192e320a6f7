"""What both schedulers know of their peers. A *peer* is one connection to one process of a worker."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from feedline.errors import FeedlineError, ProtocolError, WorkerCrashError
from feedline.pipeline.executor import Tickets
from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.streams.lane_run import LaneStart
from feedline.wire.delivery import Chunk

RUN_SECONDS = 0.05
MAX_RUN_STEPS = 4096
MIN_PATIENCE_SECONDS = 1.0
LOSSES_BEFORE_ISOLATION = 2
CRASHES_BEFORE_ERROR = 3

_PATIENCE_IN_GAPS = 4


@dataclass(eq=False, kw_only=True)
class Request(ABC):
    step_id: int
    start: Position
    steps: int
    isolate: bool
    lane: LaneStart | None = None
    started: bool = False

    @property
    @abstractmethod
    def useful(self) -> bool:
        """Whether anything that it still owes is needed."""

    @property
    @abstractmethod
    def due(self) -> Position:
        """Where its next answer must begin."""


Key = TypeVar("Key", bound=Hashable)
R = TypeVar("R", bound=Request)


@dataclass(eq=False)
class Peer(Generic[R]):
    worker: str
    heard: float
    process: int = 0
    requests: deque[R] = field(default_factory=deque)
    seconds_per_step: float | None = None
    last_step_id: int = 0
    draining: bool = False
    holds_up: bool = False  # the trainer had to wait for it, and it has not been found fast since

    def enqueue(self, request: R, now: float) -> None:
        if not self.requests:
            self.heard = now
        self.last_step_id = request.step_id
        self.requests.append(request)


class Pool(ABC, Generic[Key, R]):
    def __init__(self, byte_budget: int) -> None:
        self._byte_budget = byte_budget
        self._peers: dict[Key, Peer[R]] = {}
        self._step_ids = Tickets(1)
        self._usual_gap = 0.0  # between two answers of a busy peer
        self.buffered_bytes = 0
        self.retried_runs = 0
        self.late_answers = 0

    @abstractmethod
    def restart(self, plan: Plan, position: Position) -> None:
        """Forget what was fetched, and fetch from `position`."""

    @abstractmethod
    def abandon(self) -> None:
        """Forget what was fetched, and fetch no more."""

    @abstractmethod
    def take(self) -> Chunk | FeedlineError | None:
        """The next steps in order, or the error in their place, if either has arrived."""

    @abstractmethod
    def assign(self, now: float) -> Sequence[tuple[Key, R]]:
        """What to ask for now. Call it after every event, and now and then while waiting."""

    @property
    @abstractmethod
    def parallelism(self) -> int:
        """How many peers can be at work for us at once."""

    @abstractmethod
    def lose(self, key: Key) -> None: ...

    @abstractmethod
    def fail(self, key: Key, step_id: int, error: FeedlineError, now: float) -> None: ...

    def add(self, key: Key, worker: str, now: float, process: int = 0) -> None:
        self._peers[key] = Peer(worker, now, process)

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

    def started(self, key: Key, step_id: int) -> None:
        self._answered_request(key, step_id).started = True

    def acquit(self, key: Key) -> None:
        """This peer is about to be lost, through no fault of the step that it has started."""
        for request in self._peers[key].requests:
            request.started = False

    def due(self, key: Key) -> Position | None:
        """Where this peer's next answer must begin."""
        requests = self._peers[key].requests
        return requests[0].due if requests else None

    def _answered_request(self, key: Key, step_id: int) -> R:
        requests = self._peers[key].requests
        if not requests or requests[0].step_id != step_id:
            raise ProtocolError(f"the worker answered step id {step_id}, which was not due")
        return requests[0]

    def _is_overdue(self, peer: Peer[R], now: float, copies: int = 1) -> bool:
        # Patience doubles with each copy, or one honestly slow step would occupy the whole pool.
        patience = max(MIN_PATIENCE_SECONDS, _PATIENCE_IN_GAPS * self._usual_gap) * (1 << (copies - 1))
        return now - peer.heard > patience

    @staticmethod
    def _crash_error(plan: Plan, position: Position, lane: int | None = None) -> WorkerCrashError:
        share = f"rank {plan.reading.rank} of {plan.reading.world_size}" if lane is None else f"lane {lane}"
        return WorkerCrashError(
            f"step {plan.step_index(position)} of epoch {position.epoch} ({share}, from global row "
            f"{position.row}) killed the worker's process each of the {CRASHES_BEFORE_ERROR} times that it "
            "ran alone; the workers' logs say how they died"
        )


def blend(average: float | None, value: float) -> float:
    return value if average is None else 0.6 * average + 0.4 * value
