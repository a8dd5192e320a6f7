"""Which shards, or parts of them, a lane reads in an epoch."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.pipeline.keys import entry_point, window_order
from feedline.pipeline.permutation import permute
from feedline.pipeline.shards import Piece, Shards
from feedline.pipeline.streams.flow import Course

# With this many, their order alone mixes a lane well.
_ENOUGH_PIECES = 4


class Share(NamedTuple):
    """Of each of `shards`, every `stride`-th record from `first` on."""

    shards: Sequence[int]
    first: int = 0
    stride: int = 1


def deal_in_turn(count: int, shuffled: bool, course: Course) -> Share:
    """For shards of unknown sizes."""
    order = _shard_order(count, shuffled, course.seed, course.epoch)
    if count >= course.lanes or not count:
        return Share(order[course.lane :: course.lanes].tolist())
    first, turn = divmod(course.lane, count)
    return Share([int(order[turn])], first, len(range(turn, course.lanes, count)))


def deal_by_size(shards: Shards, shuffled: bool, course: Course) -> list[Piece]:
    """The shards are laid end to end, and the line is cut into equal ranges."""
    order, ends = _line(shards, shuffled, course.seed, course.epoch)
    lanes, total = course.lanes, int(ends[-1]) if len(ends) else 0
    stripes = shards.stripes if lanes > 1 else 1
    pieces: list[Piece] = []
    for stripe in range(stripes):
        # Back and forth, so that no lane gets the early end of every stripe.
        cut = stripe * lanes + (lanes - 1 - course.lane if stripe % 2 else course.lane)
        low, high = total * cut // (stripes * lanes), total * (cut + 1) // (stripes * lanes)
        index = int(np.searchsorted(ends, low, side="right"))
        while low < high:
            shard, end = int(order[index]), int(ends[index])
            start = end - int(shards.sizes[shard])
            if end > low:
                pieces.append(Piece(shard, low - start, min(end, high) - start))
            low, index = end, index + 1
    if shuffled and 0 < len(pieces) < _ENOUGH_PIECES and all(shards.can_enter(each.shard) for each in pieces):
        return _turned(pieces, course)
    if shuffled and stripes > 1:
        order = window_order(len(pieces), (course.seed, course.epoch, course.lane))
        return [pieces[index] for index in order.tolist()]
    # Finding a start in mid-shard may take a search, which should not delay every lane's first row.
    return pieces[1:] + pieces[:1] if pieces and pieces[0].start else pieces


def _turned(pieces: list[Piece], course: Course) -> list[Piece]:
    """From a keyed point on, and round to it. Otherwise the same records would meet in a batch each epoch."""
    point = entry_point(
        sum(each.stop - each.start for each in pieces), (course.seed, course.epoch, course.lane)
    )
    while point >= pieces[0].stop - pieces[0].start:
        point, pieces = point - (pieces[0].stop - pieces[0].start), pieces[1:] + pieces[:1]
    shard, start, stop = pieces[0]
    head = [Piece(shard, start, start + point)] if point else []
    return [Piece(shard, start + point, stop), *pieces[1:], *head]


@functools.lru_cache(maxsize=16)
def _line(
    shards: Shards, shuffled: bool, seed: int, epoch: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    order = _shard_order(len(shards.sizes), shuffled, seed, epoch)
    return order, np.cumsum(np.asarray(shards.sizes, np.int64)[order])


def _shard_order(count: int, shuffled: bool, seed: int, epoch: int) -> NDArray[np.int64]:
    order = np.arange(count, dtype=np.uint64)
    return (permute(order, count, seed, epoch) if shuffled and count else order).astype(np.int64)
