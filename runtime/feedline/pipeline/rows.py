"""The records behind one rank's share of a run of steps."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline.pipeline.order import Order
from feedline.pipeline.plan import Plan, Position


@dataclass(frozen=True)
class Rows:
    """Arrays of one shape: (steps, rows) for a run, or (rows,) for one step."""

    epochs: NDArray[np.int64]
    positions: NDArray[np.int64]
    records: NDArray[np.int64]
    draws: NDArray[np.int64]

    def step(self, index: int, rows: int) -> "Rows":
        part = index, slice(rows)
        return Rows(self.epochs[part], self.positions[part], self.records[part], self.draws[part])


def locate_rows(order: Order, plan: Plan, start: Position, steps: int) -> Rows:
    """Positions past the epoch's end wrap round: into the next epoch under `repeat`, else as padding."""
    reading = plan.reading
    first = start.row + reading.rank * plan.rank_rows
    positions = first + np.arange(steps)[:, None] * plan.batch + np.arange(plan.rank_rows)
    laps, wrapped = np.divmod(positions.ravel(), plan.rows)
    epochs = start.epoch + laps if reading.repeat else np.full_like(laps, start.epoch)

    records, draws = np.empty_like(wrapped), np.empty_like(wrapped)
    edges = [0, *(np.flatnonzero(epochs[1:] != epochs[:-1]) + 1), len(epochs)]
    for part in map(slice, edges, edges[1:]):
        epoch = int(epochs[part.start])
        records[part], draws[part] = order.locate(wrapped[part].view(np.uint64), reading.seed, epoch)

    shape = positions.shape
    if reading.repeat:
        positions = wrapped.reshape(shape)
    return Rows(epochs.reshape(shape), positions, records.reshape(shape), draws.reshape(shape))
