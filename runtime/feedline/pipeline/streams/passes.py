"""Iterations over shards of the user's, which lanes in one process can share."""

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.pipeline.digest import digest
from feedline.pipeline.generated import Generated
from feedline.pipeline.meter import size_of
from feedline.pipeline.seeding import seed_generators

# Beyond the shuffle windows' own records.
_MOST_HELD_RECORDS = 1 << 15
_MOST_HELD_BYTES = 128 << 20
_END = object()


class Shard(NamedTuple):
    source: Generated
    seed: int
    epoch: int
    number: int


class Taken(NamedTuple):
    value: Any
    digest: int
    """Of the shard's records up to this one."""


class Pass:
    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.position = 0
        self.digest = 0
        self.broken = False
        self._records: Iterator[Any] | None = None

    def advance(self) -> Taken | None:
        source, seed, epoch, number = self.shard
        self.broken = True  # a generator that has raised looks as if it had ended
        # By shard and not by lane, so that all who share a shard see the same records.
        if not source.pure:
            seed_generators((seed, epoch, number, self.position))
        if self._records is None:
            self._records = iter(source.read(source.shards[number], epoch))
        value = next(self._records, _END)
        self.broken = False
        if value is _END:
            self._records = iter(())
            return None
        self.position, self.digest = self.position + 1, digest(value, self.digest)
        return Taken(value, self.digest)


class Passes:
    """One reader's passes over shared shards, with the latest records that they went past.

    Without it, 64 lanes in one process would read a lone shard 64 times.
    """

    def __init__(self) -> None:
        self._open = weakref.WeakSet[Pass]()
        self._held: OrderedDict[tuple[Shard, int], tuple[Taken, int]] = OrderedDict()
        self._held_bytes = 0

    def find(self, shard: Shard, index: int) -> Pass:
        """The pass that gets to record `index` soonest."""
        usable = [
            each for each in self._open if each.shard == shard and each.position <= index and not each.broken
        ]
        best = max(usable, key=lambda each: each.position, default=None) or Pass(shard)
        self._open.add(best)
        return best

    def latest(self, shard: Shard) -> Pass | None:
        return max(
            (each for each in self._open if each.shard == shard), key=lambda each: each.position, default=None
        )

    def hold(self, shard: Shard, index: int, taken: Taken, at_least: int) -> None:
        """`at_least` so many records are kept, whatever their size."""
        self.release(shard, index)
        size = size_of(taken.value)
        self._held[shard, index] = taken, size
        self._held_bytes += size
        while len(self._held) > at_least and (
            len(self._held) > at_least + _MOST_HELD_RECORDS or self._held_bytes > _MOST_HELD_BYTES
        ):
            self.release(*next(iter(self._held)))

    def release(self, shard: Shard, index: int) -> Taken | None:
        taken, size = self._held.pop((shard, index), (None, 0))
        self._held_bytes -= size
        return taken
