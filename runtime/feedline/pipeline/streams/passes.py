"""One iteration over a shard of the user's, which lanes in one process can share."""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.pipeline.digest import digest
from feedline.pipeline.generated import Generated
from feedline.pipeline.meter import size_of
from feedline.pipeline.seeding import seed_generators

_MOST_HELD_RECORDS = 1 << 14
_MOST_HELD_BYTES = 64 << 20
_END = object()


class Taken(NamedTuple):
    value: Any
    digest: int
    """Of the shard's records up to this one."""


class Pass:
    """It holds the latest records that it went past, for the lanes that they belong to."""

    def __init__(self, source: Generated, key: tuple[int, int, int], shared: bool) -> None:
        self.key = key  # seed, epoch, shard
        self.position = 0
        self.digest = 0
        self._source = source
        self._shared = shared
        self._records: Iterator[Any] | None = None
        self._held: OrderedDict[int, tuple[Taken, int]] = OrderedDict()
        self._held_bytes = 0
        self.broken = False

    def can_give(self, index: int) -> bool:
        return index in self._held or (index >= self.position and not self.broken)

    def take(self, index: int) -> Taken | None:
        """None if the shard ends before it."""
        if index in self._held:
            return self._release(index)
        while taken := self._advance():
            if self.position > index:
                return taken
            if self._shared:
                self._hold(self.position - 1, taken)
        return None

    def _advance(self) -> Taken | None:
        self.broken = True  # a generator that has raised looks as if it had ended
        # By shard and not by lane, so that all who share a shard see the same records.
        if not self._source.pure:
            seed_generators((*self.key, self.position))
        if self._records is None:
            _, epoch, shard = self.key
            self._records = iter(self._source.read(self._source.shards[shard], epoch))
        value = next(self._records, _END)
        self.broken = False
        if value is _END:
            self._records = iter(())
            return None
        self.position, self.digest = self.position + 1, digest(value, self.digest)
        return Taken(value, self.digest)

    def _hold(self, index: int, taken: Taken) -> None:
        self._held[index] = taken, size_of(taken.value)
        self._held_bytes += self._held[index][1]
        while len(self._held) > _MOST_HELD_RECORDS or self._held_bytes > _MOST_HELD_BYTES:
            self._release(next(iter(self._held)))

    def _release(self, index: int) -> Taken:
        taken, size = self._held.pop(index)
        self._held_bytes -= size
        return taken


class Passes:
    """Those that one reader's lanes have open. Without it, 64 lanes would read a lone shard 64 times."""

    def __init__(self) -> None:
        self._open = defaultdict[int, weakref.WeakSet[Pass]](weakref.WeakSet)

    def find(self, source: Generated, key: tuple[int, int, int], index: int, shared: bool) -> Pass:
        """The pass that gets to record `index` soonest."""
        if not shared:
            return Pass(source, key, shared)
        known = self._open[id(source)]
        usable = [each for each in known if each.key == key and each.can_give(index)]
        best = max(usable, key=lambda each: each.position, default=None) or Pass(source, key, shared)
        known.add(best)
        return best
