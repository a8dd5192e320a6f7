"""Lines up the blocks of a rank's lanes, step by step. There is no I/O or thread here."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from feedline.client.lanes.book import Book
from feedline.client.lanes.weft import Piece, Weft
from feedline.errors import FeedlineError
from feedline.pipeline.block import Block, News
from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.skipping import Skip

PROBED_STEPS = 64
"""How far ahead to look into another rank's lane at a time."""

_MOST_SINGLE_STEPS = 256
# Steps that are joined at once share their memory, so any one of them keeps all of it alive.
_MOST_JOINED_BYTES = 16 << 20


@dataclass(eq=False)
class Strand:
    """One lane's blocks that have come and are not cut yet."""

    received: int  # the step of the next block to come
    pieces: deque[Piece] = field(default_factory=deque)
    length: int | None = None
    closing: Piece | None = None  # what it gives to every step after its end
    error: FeedlineError | None = None

    @property
    def wants_more(self) -> bool:
        return self.closing is None and self.error is None

    def stacked_steps(self) -> int:
        """How many of the next steps can be joined at once."""
        steps = 0
        for piece in self.pieces:
            if not (piece.block.stacked and [*piece.block.data] == [*self.pieces[0].block.data]):
                break
            steps += piece.steps
        return steps

    def take(self, steps: int) -> list[Piece]:
        taken = []
        while steps:
            piece = self.pieces.popleft()
            if piece.steps > steps:
                self.pieces.appendleft(piece._replace(first=piece.first + steps, steps=piece.steps - steps))
                piece = piece._replace(steps=steps)
            taken.append(piece)
            steps -= piece.steps
        return taken


class Loom:
    """One epoch, from some step on. A step is cut only once it is known whether it is the last."""

    def __init__(self, plan: Plan, book: Book, start: Position) -> None:
        self.plan, self.epoch = plan, start.epoch
        self.step = start.row // plan.batch  # the next to be cut
        self.strands = {lane: Strand(self.step) for lane in plan.own_lanes}
        self.over = False
        self._book = book
        self._skips = defaultdict[int, list[tuple[int, Skip]]](list)
        self._error: FeedlineError | None = None
        self._awaited: Strand | None = None

    @property
    def stuck(self) -> bool:
        """Whether the lane that the last `cut` stopped at has still brought nothing."""
        return bool(self._awaited and self._awaited.wants_more and not self._awaited.pieces)

    def add(self, lane: int, blocks: list[Block], news: News, nbytes: int) -> None:
        """Another rank's lane brings only news."""
        try:
            self._book.note(self.epoch, lane, news)
        except FeedlineError as error:
            self.fail(lane, error)
            return
        strand, size = self.strands.get(lane), self.plan.lane_rows
        if strand is None:
            return
        for step, skip in news.skips:
            self._skips[strand.received + step].append((lane, skip))
        strand.length = strand.length if news.length is None else news.length
        step_bytes = nbytes // max(1, sum(block.steps for block in blocks))
        for block in blocks:
            left = size if strand.length is None else strand.length - strand.received * size
            rows = size if self.plan.outline.tail == "pad" else min(size, left)
            if left <= 0:
                strand.closing = Piece(block, 0, 1, rows, step_bytes, shared=True)
                break
            strand.pieces.append(Piece(block, 0, block.steps, rows, step_bytes))
            strand.received += block.steps

    def fail(self, lane: int, error: FeedlineError) -> None:
        """The error takes the place of the lane's next block."""
        if lane in self.strands:
            self.strands[lane].error = error
        else:
            self._error = error

    def lacking(self) -> list[int]:
        """The lanes that have nothing for the next step yet."""
        return [lane for lane, strand in self.strands.items() if strand.wants_more and not strand.pieces]

    def unknown_lanes(self) -> list[int]:
        """The other ranks' lanes, if only news of them can tell whether the next step is the last."""
        steps, exact = self._book.extent(self.plan, self.epoch)
        if exact or self.step + 1 < steps or self.lacking():
            return []
        others = (lane for lane in range(self.plan.lanes) if lane not in self.strands)
        return [lane for lane in others if self._book.length(self.epoch, lane) is None]

    def cut(self, most: int) -> Weft | FeedlineError | None:
        """The next steps, or the error in their place, if they are complete. After an error it is over."""
        if self.over:
            return None
        starved = [strand for strand in self.strands.values() if not (strand.pieces or strand.closing)]
        known, exact = self._book.extent(self.plan, self.epoch)
        end = min(known if exact else known - 1, self.step + most)
        if starved or (self.step >= end and not (exact and self.step >= known)):
            # Lane by lane, so that of two errors in one step the same one always comes.
            error = starved[0].error if starved else self._error
            self.over, self._awaited = error is not None, starved[0] if starved else None
            return error
        weft, first = Weft(self.plan), self.step
        if self.step < end and not self._cut_stacked(weft, end):
            self._cut_singly(weft, min(end, first + _MOST_SINGLE_STEPS))
        weft.ends_epoch = self.over = exact and self.step >= known
        # An epoch with no step may still have had bad records.
        for step in [step for step in self._skips if step < self.step or self.over]:
            found = sorted(self._skips.pop(step), key=lambda each: each[0])
            weft.skips[step - first] = [skip for _, skip in found]
        return weft

    def _cut_stacked(self, weft: Weft, end: int) -> bool:
        strands = self.strands.values()
        if steps := min(end - self.step, *(strand.stacked_steps() for strand in strands)):
            step_bytes = sum(strand.pieces[0].step_bytes for strand in strands)
            steps = min(steps, max(1, _MOST_JOINED_BYTES // max(1, step_bytes)))
            weft.stacked = [strand.take(steps) for strand in strands]
            self.step += steps
        return bool(steps)

    def _cut_singly(self, weft: Weft, end: int) -> None:
        strands = self.strands.values()
        while self.step < end and all(strand.pieces or strand.closing for strand in strands):
            if weft.singles and all(strand.pieces and strand.pieces[0].block.stacked for strand in strands):
                return
            pieces = (strand.take(1)[0] if strand.pieces else strand.closing for strand in strands)
            weft.singles.append([piece for piece in pieces if piece and not piece.block.dead])
            self.step += 1
