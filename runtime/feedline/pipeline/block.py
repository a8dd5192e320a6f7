"""What a run hands on: blocks of data, and news about them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.pipeline.skipping import Skip

BLOCK_BYTES = 4 << 20
"""The most that a block of several stacked steps holds."""

Skips = list[tuple[int, Skip]]
"""Bad records, each with its step."""


@dataclass(slots=True)
class Block:
    """A rank's or a lane's part of one step, or of several that are stacked along a new first axis.

    `data` is a plain nest that may hold deferred arrays. Unless the pipeline is pure, it may also point
    into buffers that user code writes again, so it is good only until the run goes on.
    """

    data: Any
    valid: NDArray[np.bool_] | None = None  # None when every row is valid
    stacked: int = 0
    dead: bool = False  # the lane has nothing for this step

    @property
    def steps(self) -> int:
        return self.stacked or 1


@dataclass(slots=True)
class News:
    """What a run has learnt since it was last asked. All but `skips` are facts about a lane."""

    skips: Skips = field(default_factory=list)
    """Their steps are counted from the first block since the last news."""
    cursors: list[tuple[int, str]] = field(default_factory=list)
    """Each with the number of the lane's rows that lie before it."""
    reach: int = 0
    """The lane has at least this many rows."""
    length: int | None = None
    witnesses: dict[str, int] = field(default_factory=dict)
    """The digest of each shard that the lane shared with others and read to its end."""
