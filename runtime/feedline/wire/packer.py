"""Lays blocks out in one frame's payload."""

from collections.abc import Sequence

import numpy as np

from feedline.devices.device import Array
from feedline.pipeline.deferred import Deferred
from feedline.wire.buffers import Bytes
from feedline.wire.layout import FlatBlock, encode_layout

# Below this, one more buffer for sendmsg costs more than the copy that it saves.
_SMALLEST_BORROWED = 16 << 10


class Packer:
    """Writes each block into `arena` as it is added.

    With `borrow`, large arrays that already exist are not copied: their place in the arena stays untouched,
    and `parts` hands them out in its stead. They must then not change until the frame is sent.
    """

    def __init__(self, arena: Bytes, borrow: bool) -> None:
        self._arena = arena
        self._borrow = borrow
        self._blocks: list[tuple[int, FlatBlock]] = []
        self._parts: list[memoryview] = []
        self._covered = 0  # how much of the payload `_parts` makes up
        self.size = 0
        self.steps = 0

    def fits(self, block: FlatBlock) -> bool:
        return self.size + block.size <= len(self._arena)

    def add(self, block: FlatBlock) -> None:
        for start, leaf in block.leaves:
            if pieces := self._borrow and _pieces(leaf):
                self._splice(self.size + start, pieces)
                continue
            out: Array = np.ndarray(leaf.shape, leaf.dtype, self._arena, self.size + start)
            if isinstance(leaf, Deferred):
                leaf.write(out)
            else:
                out[...] = leaf
        block.leaves.clear()
        self._blocks.append((self.size, block))
        self.size += block.size
        self.steps += block.steps

    def layout(self) -> bytes:
        return encode_layout(self._blocks)

    def parts(self) -> list[memoryview]:
        return [*self._parts, self._arena[self._covered : self.size].data]

    def _splice(self, start: int, pieces: Sequence[Array]) -> None:
        self._parts.append(self._arena[self._covered : start].data)
        self._parts += [piece.reshape(-1).view(np.uint8).data for piece in pieces]
        self._covered = start + sum(piece.nbytes for piece in pieces)


def _pieces(leaf: Array | Deferred) -> Sequence[Array] | None:
    if isinstance(leaf, Deferred):
        return leaf.pieces(_SMALLEST_BORROWED)
    return [leaf] if leaf.nbytes >= _SMALLEST_BORROWED and leaf.flags.c_contiguous else None
