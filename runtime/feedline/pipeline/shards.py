"""What a stream asks of its source. File formats implement this, and so does `fl.stream`."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from feedline.devices.device import Array
from feedline.pipeline.fingerprint import Fingerprint

Mark = tuple[int, ...]
"""A place in a piece. Saved states hold marks, so a format never changes what one means."""


class Piece(NamedTuple):
    """Part of a shard, in the units of `Shards.sizes`.

    However `[0, size)` is cut into pieces, each of the shard's records belongs to exactly one of them.
    """

    shard: int
    start: int
    stop: int


class Slab(ABC):
    """Consecutive records that have been read, and perhaps not parsed. It stays valid for ever."""

    mark: Mark
    """Reading the piece from here begins with this slab's first record."""

    @abstractmethod
    def __len__(self) -> int:
        """Bad records count too."""

    @abstractmethod
    def record(self, index: int) -> Any:
        """Parse a record, for the caller to own. Raises `BadRecordError` for a bad one."""

    @abstractmethod
    def where(self, index: int) -> str:
        """The record's file, and its line, row or offset."""

    def columns(self) -> dict[str, Array] | None:
        """All the records at once, if they are dicts and none is bad.

        A column of numbers is what the default collate makes of its values. Any other is a flat array of
        objects, with the values themselves. The caller does not write to them.
        """
        return None


class Shards(ABC):
    name: str
    """As errors, costs and traces name the stage."""
    sizes: Sequence[int]
    """Lanes get equal shares of the sum. A shard of size 0 is not read."""
    stripes = 1
    """Into how many separate ranges a lane's share is cut. More even out records that grow along a file,
    and suit a format that can begin in mid-shard for free."""
    pure = True

    def can_enter(self, shard: int) -> bool:
        """Whether two pieces of the shard cost little more to read than one that covers both."""
        return False

    @abstractmethod
    def fingerprint(self) -> Fingerprint:
        """Whatever decides which records there are, in a few small parts."""

    @abstractmethod
    def read(self, piece: Piece, mark: Mark | None) -> Generator[Slab, None, None]:
        """The piece's records in order, from its start or from the mark of one of its slabs.

        Where slabs end is free, and need not be the same twice. Many lanes read at once, each holding a
        few slabs, so keep them small. Raises `DataError` if the shard cannot be read to its end.
        """
