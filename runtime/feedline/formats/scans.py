"""Passes over a file from front to back, and a way for the lanes of one process to share them."""

import threading
import weakref
from bisect import bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from feedline.formats.files import File
from feedline.formats.framing import Format, Raw, in_runs

_KEPT_BYTES = 64 << 20
_OVERHEAD_BYTES = 160
_START_OF = attrgetter("start")


class Place(NamedTuple):
    """Of a record: `ordinal` records come before it."""

    ordinal: int
    offset: int
    line: int


START = Place(0, 0, 1)


class Run:
    """The records with ordinals from `start` to before `stop`."""

    def __init__(self, start: int, records: list[Raw]) -> None:
        self.start = start
        self.stop = start + len(records)
        self.records = records
        self.weight = records[-1][0] - records[0][0] + len(records[-1][2]) + _OVERHEAD_BYTES * len(records)

    def place(self, index: int) -> Place:
        return Place(self.start + index, *self.records[index][:2])

    def since(self, ordinal: int) -> "Run":
        return self if ordinal == self.start else Run(ordinal, self.records[ordinal - self.start :])


def scan(format: Format, file: File, place: Place) -> Iterator[Run]:
    ordinal = place.ordinal
    for records in in_runs(format.records(file, place.offset, place.line)):
        yield Run(ordinal, records)
        ordinal += len(records)


class _Pass:
    """A scan that any lane may move on."""

    def __init__(self, runs: Iterator[Run], place: Place) -> None:
        self.runs = runs
        self.ordinal = place.ordinal
        self.offset = place.offset


class _Passes:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.live: weakref.WeakSet[_Pass] = weakref.WeakSet()
        self.kept: list[Run] = []
        self.count: int | None = None  # of records, once a pass has come to the end


class SharedScans:
    """Lanes move through a file side by side. The first to need a run reads it, and the rest find it kept.

    A lane that falls behind what is kept makes a pass of its own, so memory is bounded and nobody waits.
    """

    def __init__(self, format: Format) -> None:
        self._format = format
        self._lock = threading.Lock()
        self._files: defaultdict[File, _Passes] = defaultdict(_Passes)
        self._oldest_first: deque[tuple[_Passes, Run]] = deque()
        self._weight = 0

    def follow(self, file: File, place: Place) -> Iterator[Run]:
        """The same records as `scan` gives."""
        is_plain = self._format.is_plain(file)
        with self._lock:
            passes = self._files[file]
        wanted, own = place.ordinal, None
        while True:
            with passes.lock:
                if wanted == passes.count:
                    return
                if not (run := self._kept(passes, wanted)):
                    own = self._nearest(passes, own, wanted, place.offset)
                    if own is None:
                        # Getting there costs a compressed file as much as keeping what lies on the way.
                        start = place if is_plain else START
                        own = _Pass(scan(self._format, file, start), start)
                        passes.live.add(own)
                    if not (run := self._advance(passes, own, wanted)):
                        return
            yield run.since(wanted)
            wanted, place = run.stop, run.place(len(run.records) - 1)

    def _kept(self, passes: _Passes, ordinal: int) -> Run | None:
        with self._lock:
            index = bisect_right(passes.kept, ordinal, key=_START_OF)
            return passes.kept[index - 1] if index and ordinal < passes.kept[index - 1].stop else None

    def _nearest(self, passes: _Passes, own: _Pass | None, ordinal: int, offset: int) -> _Pass | None:
        """Another lane's pass is not taken so far ahead that it would lose its place."""
        usable = [
            each
            for each in passes.live
            if each.ordinal <= ordinal and (each is own or offset - each.offset < _KEPT_BYTES // 16)
        ]
        return max(usable, key=lambda each: (each.ordinal, each is own), default=None)

    def _advance(self, passes: _Passes, chosen: _Pass, ordinal: int) -> Run | None:
        try:
            for run in chosen.runs:
                chosen.ordinal, chosen.offset = run.stop, run.records[-1][0]
                self._keep(passes, run)
                if ordinal < run.stop:
                    return run
        except BaseException:
            # To the next lane, a generator that has failed would look like the end of the file.
            passes.live.discard(chosen)
            raise
        passes.count = chosen.ordinal
        return None

    def _keep(self, passes: _Passes, run: Run) -> None:
        with self._lock:
            insort(passes.kept, run, key=_START_OF)
            self._oldest_first.append((passes, run))
            self._weight += run.weight
            while self._weight > _KEPT_BYTES:
                owner, oldest = self._oldest_first.popleft()
                owner.kept.remove(oldest)
                self._weight -= oldest.weight
