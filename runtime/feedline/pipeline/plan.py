"""How an epoch is cut into steps, and a step into ranks. Readers and workers do the same arithmetic."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from feedline.errors import ConfigError
from feedline.pipeline.arguments import MAX_COUNT, nearest
from feedline.pipeline.fingerprint import Fingerprint

Tail = Literal["keep", "drop", "pad"]
Collation = Literal["default", "list", "custom"]
"""Who gives a batch its form: the default collate, `collate=list`, or the user's code."""

MAX_LANES = 4096


class Position(NamedTuple):
    """A place in the run: `row` global rows of `epoch` lie before it."""

    epoch: int
    row: int


@dataclass(frozen=True)
class Outline:
    """All that a reader needs to know of a pipeline, without its code or data."""

    order: Fingerprint
    rows: int
    batch_size: int | None
    tail: Tail
    mask: str | None
    lanes: int = 0
    """Above zero for a stream, whose `rows` are not known."""
    collation: Collation = "default"
    skips: bool = False
    phases: tuple[tuple[int, Fingerprint], ...] = ()
    """A mix's schedule: what joins the fingerprint once each start row is passed."""

    def order_until(self, mixed: int) -> dict[str, str | int | bool | None]:
        """The fingerprint of a position that has drawn `mixed` rows of a mix. The rest may still change."""
        order = dict(self.order)
        for start, facts in self.phases:
            if start < max(1, mixed):
                order |= facts
        return order

    def facts(self) -> dict[str, object]:
        """Everything that must stay the same under a running reader."""
        batching = {"batch size": self.batch_size, "tail": self.tail, "mask": self.mask}
        return {**self.order_until(MAX_COUNT), **batching, "on_error": "skip" if self.skips else "raise"}


@dataclass(frozen=True)
class Reading:
    """What one reader chooses."""

    seed: int = 0
    rank: int = 0
    world_size: int = 1
    repeat: bool = False


class Plan:
    """An outline as one reader sees it. Refuses a reading that could not keep the guarantees."""

    def __init__(self, outline: Outline, reading: Reading) -> None:
        self.outline = outline
        self.reading = reading
        self.lanes = outline.lanes
        self.endless = bool(self.lanes or (outline.phases and reading.repeat))
        """Arithmetic finds no end to an epoch: a stream's is found by reading; a repeated mix has none."""
        self.rows = MAX_COUNT if self.endless else outline.rows
        self.batch = outline.batch_size or reading.world_size
        if self.lanes:
            self._require_lanes_fit()
        self.lane_rows = self.batch // (self.lanes or 1)
        self.regroups = bool(self.lanes) and outline.tail == "drop" and not reading.repeat
        """Batches stay whole as lanes end, and so are no longer the lanes' steps."""
        share = self.lanes // reading.world_size
        self.own_lanes = range(reading.rank * share, (reading.rank + 1) * share)
        self.rank_rows, uneven = divmod(self.batch, reading.world_size)
        if uneven:
            smaller = self.batch - uneven
            fitting = f"{smaller} or " if smaller else ""
            raise ConfigError(
                f"the global batch size {self.batch} is not a multiple of the world size "
                f"{reading.world_size}; {fitting}{smaller + reading.world_size} would do"
            )
        if reading.repeat and not self.rows:
            raise ConfigError("repeat=True needs at least one record, and the pipeline has none")
        drops = outline.tail == "drop" and not reading.repeat
        # No step of an epoch begins at this row or after it.
        self.end_row = self.rows - self.batch + 1 if drops else self.rows

    def _require_lanes_fit(self) -> None:
        ranks = self.reading.world_size
        if self.outline.batch_size is None and ranks > 1:
            raise ConfigError(
                f'{ranks} ranks cannot share a stream unless it ends in .batch(size, tail="pad")'
            )
        if self.lanes % ranks and not self.batch % ranks:
            fitting = [
                count
                for count in range(ranks, min(self.batch, MAX_LANES) + 1, ranks)
                if not self.batch % count
            ]
            raise ConfigError(
                f"the world size {ranks} does not divide the stream's {self.lanes} lanes; "
                f"with batches of {self.batch}, lanes={nearest(fitting or [ranks], self.lanes)} would do"
            )
        if ranks > 1 and self.outline.tail != "pad" and not self.reading.repeat:
            raise ConfigError(
                f'a stream\'s lanes end at different steps, so tail="{self.outline.tail}" cannot end {ranks} '
                'ranks together; use .batch(size, tail="pad"), or Loader(repeat=True)'
            )

    def require_even_tail(self, row: int) -> None:
        """Refuse to read from `row` if the epoch would end on a short batch that ranks must share."""
        short = (self.rows - row) % self.batch
        if short and self.outline.tail == "keep" and self.reading.world_size > 1 and not self.reading.repeat:
            start = f" from row {row} on" if row else ""
            raise ConfigError(
                f"{self.rows} rows in global batches of {self.batch}{start} leave a tail of {short}, and "
                f'tail="keep" cannot give {self.reading.world_size} ranks equal parts of it; '
                f'use .batch(size, tail="pad") to get every record, or tail="drop"'
            )

    def steps_from(self, row: int) -> int:
        """How many steps a loop yields that begins at `row`."""
        if self.reading.repeat or self.lanes:
            return MAX_COUNT
        return max(0, -((row - self.end_row) // self.batch))

    def after(self, start: Position, steps: int) -> Position:
        """Where the step begins that follows `steps` steps from `start`."""
        row = start.row + steps * self.batch
        if self.reading.repeat:
            return Position(start.epoch + row // self.rows, row % self.rows)
        return Position(start.epoch, row) if row < self.end_row else Position(start.epoch + 1, 0)

    def step_index(self, position: Position) -> int:
        """A step's number within its epoch, or within the whole run under `repeat`."""
        before = position.epoch * self.rows if self.reading.repeat and not self.endless else 0
        return (before + position.row) // self.batch

    def rows_in_step(self, row: int) -> int:
        """How many rows this rank gets in the step that begins at `row`."""
        if self.outline.tail == "keep" and not self.reading.repeat:
            return min(self.rank_rows, self.rows - row)
        return self.rank_rows
