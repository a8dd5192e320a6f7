"""Cuts an indexed pipeline's steps into runs, and keeps them in order. A *run* is some consecutive steps."""

from collections import deque
from dataclasses import dataclass, field

from feedline.client.peers import Peer, Request
from feedline.errors import FeedlineError
from feedline.pipeline.plan import Plan, Position
from feedline.wire.delivery import Chunk


@dataclass(eq=False)
class Run:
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
    run: Run
    # The part of the run that is still to come.
    next: int
    end: int

    @property
    def useful(self) -> bool:
        return self.run.wanted and self.run.received < self.end

    @property
    def due(self) -> Position:
        return self.run.plan.after(self.run.start, self.next)


@dataclass
class EarlyRun:
    """A run that was cut before its turn, for a slow peer."""

    first: int  # counted as `Frontier._steps` is
    run: Run
    peer: Peer[RunRequest]


class Frontier:
    """Where the next run begins."""

    def __init__(self, plan: Plan, position: Position) -> None:
        self._plan, self._position = plan, position
        self._steps = 0  # that lie before it
        self.reading_epoch = position.epoch
        self.early: deque[EarlyRun] = deque()

    def reached(self) -> Run | None:
        """The next run, if it was cut early."""
        if self.early and self.early[0].first == self._steps:
            return self._pass(self.early.popleft().run)
        return None

    def cut(self, steps: int) -> Run | None:
        """The next run, of at most `steps`. Not while one can be `reached`."""
        if self.early:
            steps = min(steps, self.early[0].first - self._steps)
        run = self._run(self._position, steps)
        return run and self._pass(run)

    def cut_early(self, steps: int, lead: int, peer: Peer[RunRequest]) -> Run | None:
        """A run that begins at least `lead` steps further on."""
        if self.early:
            lead = max(lead, self.early[-1].first + self.early[-1].run.steps - self._steps)
        start, skip = self._position, lead
        if skip >= (left := self._plan.steps_from(start.row)):
            start, skip = Position(start.epoch + 1, 0), skip - left
        if skip >= self._plan.steps_from(start.row):
            return None
        if run := self._run(self._plan.after(start, skip), steps):
            self.early.append(EarlyRun(self._steps + lead, run, peer))
        return run

    def _run(self, start: Position, steps: int) -> Run | None:
        # Reading into the next epoch hides the gap between two loops. Any further is likely to be wasted.
        if start.epoch > self.reading_epoch + 1 and not self._plan.reading.repeat:
            return None
        return Run(self._plan, start, min(steps, self._plan.steps_from(start.row)))

    def _pass(self, run: Run) -> Run:
        self._position = self._plan.after(run.start, run.steps)
        self._steps += run.steps
        return run
