"""Some steps' blocks from all of a rank's lanes, and the copy that makes batches of them."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import FeedlineError
from feedline.pipeline.block import Block
from feedline.pipeline.failures import stage_failure
from feedline.pipeline.nest import FieldError, detach
from feedline.pipeline.plan import Plan
from feedline.pipeline.skipping import Skip
from feedline.pipeline.streams.join import JOIN, Allocate, Part, join, join_stacked
from feedline.wire.delivery import Chunk


class Piece(NamedTuple):
    """A block, or `steps` of a stacked one's steps from `first` on."""

    block: Block
    first: int
    steps: int
    rows: int  # in each step
    step_bytes: int
    shared: bool = False  # other steps are made from it too

    def single(self) -> Part:
        data = self.block.data
        if self.block.stacked:
            data = {name: column[self.first] for name, column in data.items()}
        # With no other lane left to join it to, nothing else would copy it.
        return Part(detach(data) if self.shared or self.block.stacked else data, self.rows)


@dataclass
class Weft:
    """It has either `stacked` steps, by lane, or `singles`, by step and then by lane."""

    plan: Plan
    stacked: list[list[Piece]] = field(default_factory=list)
    singles: list[list[Piece]] = field(default_factory=list)
    skips: dict[int, list[Skip]] = field(default_factory=dict)
    ends_epoch: bool = False

    @property
    def nbytes(self) -> int:
        return sum(piece.steps * piece.step_bytes for each in self.stacked or self.singles for piece in each)

    def weave(self, allocate: Allocate = np.empty) -> list[Chunk | FeedlineError]:
        """The steps, up to the first whose blocks do not fit together, and then the error."""
        chunk = Chunk(skips=self.skips, nbytes=self.nbytes)
        singles = self.singles
        if self.stacked:
            try:
                lanes = [_whole(pieces) for pieces in self.stacked]
                steps = sum(piece.steps for piece in self.stacked[0])
                chunk.append(join_stacked(lanes, self.plan.lane_rows, allocate), None, steps)
            except FieldError:  # one at a time, it comes at its own step
                singles = [list(step) for step in zip(*map(_step_by_step, self.stacked), strict=True)]
        try:
            for pieces in singles:
                data = join([piece.single() for piece in pieces], self.plan.outline.collation, allocate)
                chunk.append(data, self._marks(pieces), 0)
        except Exception as error:
            return [*([chunk] if chunk.data else []), stage_failure(error, JOIN)]
        chunk.ends_epoch = self.ends_epoch
        return [chunk]

    def _marks(self, pieces: list[Piece]) -> Any:
        """Also for a short batch, since nothing else says how many rows that has."""
        whole = sum(piece.rows for piece in pieces) == self.plan.rank_rows
        if whole and all(piece.block.valid is None for piece in pieces):
            return None
        marks = [
            np.ones(each.rows, np.bool_) if each.block.valid is None else each.block.valid for each in pieces
        ]
        return np.concatenate(marks)


def _step_by_step(pieces: list[Piece]) -> list[Piece]:
    return [
        piece._replace(first=piece.first + step, steps=1) for piece in pieces for step in range(piece.steps)
    ]


def _whole(pieces: list[Piece]) -> dict[str, Any]:
    whole = {}
    for name in pieces[0].block.data:
        parts = [piece.block.data[name][piece.first : piece.first + piece.steps] for piece in pieces]
        if len(parts) == 1:
            whole[name] = parts[0]
        elif (
            all(isinstance(part, np.ndarray) for part in parts)
            and len({(part.dtype, part.shape[1:]) for part in parts}) == 1
        ):
            whole[name] = np.concatenate(parts)
        else:
            whole[name] = list(itertools.chain.from_iterable(parts))
    return whole
