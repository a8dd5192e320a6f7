"""What a reader knows of a stream's lanes. These are facts about the data, whoever found them."""

import bisect
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline.errors import StateError
from feedline.pipeline.arguments import MAX_COUNT
from feedline.pipeline.block import News
from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.streams.cursors import LaneCursor
from feedline.pipeline.streams.flow import diverged

_CURSORS_TOLD_AHEAD = 3
_WITNESSES_KEPT = 128


class Extent(NamedTuple):
    steps: int
    """The epoch has at least these."""
    exact: bool


class Edit(NamedTuple):
    """A mix's schedule was changed before a resume. Lanes that are replayed must not run into the change."""

    resumed_at: Position
    lane_row: int
    changed_from: int
    old_schedule: dict[str, str]


@dataclass(slots=True)
class _Lane:
    rows: list[int] = field(default_factory=list)  # of the cursors, rising
    cursors: list[str] = field(default_factory=list)
    reach: int = 0
    length: int | None = None

    def index(self, row: int) -> int:
        """Of the last cursor at or before `row`, or -1."""
        return bisect.bisect_right(self.rows, row) - 1


@dataclass
class _Epoch:
    lanes: defaultdict[int, _Lane] = field(default_factory=lambda: defaultdict(_Lane))
    witnesses: dict[str, int] = field(default_factory=dict)
    reach: int = 0
    ended_lanes: int = 0
    untold: set[int] = field(default_factory=set)


class Book:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._epochs = defaultdict[int, _Epoch](_Epoch)
        self.edit: Edit | None = None

    def note(self, epoch: int, index: int, news: News, firsthand: bool = True) -> None:
        """Raises if the news contradicts what is known."""
        if firsthand and self.edit and epoch == self.edit.resumed_at.epoch:
            _require_unread(self.edit, index, news)
        with self._lock:
            known = self._epochs[epoch]
            lane = known.lanes[index]
            if firsthand:
                known.untold.add(index)
            _require_agreement(index, lane, news, known.witnesses)
            for row, cursor in news.cursors:
                at = lane.index(row)
                if at < 0 or lane.rows[at] != row:
                    lane.rows.insert(at + 1, row)
                    lane.cursors.insert(at + 1, cursor)
            lane.reach = max(lane.reach, news.reach, news.length or 0)
            known.reach = max(known.reach, lane.reach)
            if news.witnesses:
                known.witnesses = dict(list((known.witnesses | news.witnesses).items())[-_WITNESSES_KEPT:])
            if lane.length is None and news.length is not None:
                lane.length = news.length
                known.ended_lanes += 1

    def cursor(self, epoch: int, index: int, row: int) -> str:
        """The one that is quickest to go on from. Empty for the lane's start."""
        with self._lock:
            lane = self._epochs[epoch].lanes[index]
            at = lane.index(row)
            return lane.cursors[at] if at >= 0 else ""

    def length(self, epoch: int, index: int) -> int | None:
        with self._lock:
            return self._epochs[epoch].lanes[index].length

    def extent(self, plan: Plan, epoch: int) -> Extent:
        with self._lock:
            known = self._epochs[epoch]
            return Extent(-(-known.reach // plan.lane_rows), known.ended_lanes == plan.lanes)

    def has_idle_rank(self, plan: Plan, epoch: int) -> bool:
        """Whether some rank only pads by now, and so depends on news of the others for each step."""
        with self._lock:
            known, share = self._epochs[epoch], len(plan.own_lanes)
            if not share <= known.ended_lanes < plan.lanes:
                return False
            ended = [known.lanes[index].length is not None for index in range(plan.lanes)]
        return any(all(ended[first : first + share]) for first in range(0, plan.lanes, share))

    def locate(self, plan: Plan, position: Position) -> tuple[int, int]:
        """The step of the lanes in which `position` lies, and how many of that step's rows come before it.

        Under `tail="drop"` the rows close up as lanes end, so the answer holds once their ends are known.
        """
        if not plan.regroups:
            return position.row // plan.batch, 0
        with self._lock:
            lengths = [self._epochs[position.epoch].lanes[index].length for index in range(plan.lanes)]
        ends = [length for length in lengths if length is not None]

        def rows_before(step: int) -> int:
            row = step * plan.lane_rows
            return sum(min(end, row) for end in ends) + row * (plan.lanes - len(ends))

        least = position.row // plan.batch
        if rows_before(least) == position.row < rows_before(least + 1):
            return least, 0
        most = -(-max(ends) // plan.lane_rows) if len(ends) == plan.lanes else position.row // plan.lane_rows
        step = bisect.bisect_right(range(most + 1), position.row, key=rows_before) - 1
        return step, position.row - rows_before(step)

    def lane_row(self, plan: Plan, position: Position) -> int:
        return self.locate(plan, position)[0] * plan.lane_rows

    def forget_before(self, plan: Plan, position: Position) -> None:
        """Keep what it takes to go on from `position`, and what other ranks may not have heard yet."""
        with self._lock:
            for epoch in [epoch for epoch in self._epochs if abs(epoch - position.epoch) > 1]:
                del self._epochs[epoch]
            row = self.lane_row(plan, position)
            for lane in self._epochs[position.epoch].lanes.values():
                if (stale := lane.index(row)) > 0:
                    del lane.rows[:stale], lane.cursors[:stale]

    def untold_epochs(self) -> list[int]:
        with self._lock:
            return [epoch for epoch, known in self._epochs.items() if known.untold]

    def tell(self, plan: Plan, epoch: int, row: int) -> dict[int, News]:
        """What other ranks can use: our own lanes, and any that we looked into. The trainer is at `row`."""
        with self._lock:
            known, told = self._epochs[epoch], {}
            for index in known.untold.union(plan.own_lanes):
                lane = known.lanes[index]
                first, last = max(0, lane.index(row)), lane.index(MAX_COUNT)
                picks = {
                    first + (last - first) * part // _CURSORS_TOLD_AHEAD
                    for part in range(_CURSORS_TOLD_AHEAD + 1)
                }
                cursors = [(lane.rows[at], lane.cursors[at]) for at in sorted(picks)] if lane.rows else []
                told[index] = News([], cursors, lane.reach, lane.length)
            told[plan.own_lanes[0]].witnesses = dict(known.witnesses)
            known.untold.clear()
            return told


def _require_unread(edit: Edit, index: int, news: News) -> None:
    for row, text in news.cursors:
        if 0 < row <= edit.lane_row and (mixed := LaneCursor.parse(text).mixed) > edit.changed_from:
            reach = (
                "depended on all of it" if mixed == MAX_COUNT else f"had drawn on it up to about row {mixed}"
            )
            raise StateError(
                f"the mix's schedule has changed from row {edit.changed_from} on, but when the state was "
                f"saved, lane {index} {reach}; change it further on"
            )


def _require_agreement(index: int, lane: _Lane, news: News, witnesses: dict[str, int]) -> None:
    lengths = [length for length in (lane.length, news.length) if length is not None]
    if lengths and min(lengths) < max(lane.reach, news.reach, *lengths):
        raise diverged(index, f"it has {min(lengths)} rows in one run, and more in another")
    if any(witnesses.get(shard, digest) != digest for shard, digest in news.witnesses.items()):
        raise diverged(index, "a shard gave it other records than it gave a lane that shares the shard")
