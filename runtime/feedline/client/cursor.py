"""Where the trainer is. This is the only record of it anywhere."""

from feedline.pipeline.plan import Plan, Position


class Cursor:
    """Counts the global rows handed to the caller, and holds the rules for where a loop begins.

    An epoch whose last batch was handed over is `finished`. It stays the cursor's epoch until the next loop,
    so that a state saved then still knows the epoch in which it was saved.
    """

    __slots__ = ("_empty_loop_due", "_end_row", "_resuming", "epoch", "finished", "row", "skipped", "steps")

    def __init__(self) -> None:
        self.steps = 0  # handed over, in all
        self.skipped = 0  # bad records, in those steps
        self._end_row = 0
        self.jump(Position(0, 0))

    @property
    def current_epoch(self) -> int:
        """The epoch that the next loop reads."""
        return self.epoch + (self.finished and not self._empty_loop_due)

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.row)

    def jump(self, position: Position, finished: bool = False) -> None:
        """Move, and have the next loop go on from there."""
        self.epoch, self.row = position
        self.finished = finished
        self._resuming = True
        self._empty_loop_due = False

    def set_epoch(self, epoch: int) -> bool:
        """Returns whether the position moved."""
        if epoch != self.epoch or (self.finished and not self._resuming):
            self.jump(Position(epoch, 0))
            return True
        self._empty_loop_due = self.finished
        return False

    def seek(self, plan: Plan, step: int) -> None:
        here = Position(self.current_epoch, 0) if self.finished else self.position
        ahead = step - plan.step_index(here)
        # A resume with another batch size shifts the steps. Going forward keeps to the shifted ones.
        if ahead < 0:
            here, ahead = Position(0 if plan.reading.repeat and not plan.endless else here.epoch, 0), step
        if plan.reading.repeat:
            self.jump(plan.after(here, ahead))
        else:
            self.jump(Position(here.epoch, min(here.row + ahead * plan.batch, plan.rows)))

    def begin_loop(self, plan: Plan) -> int:
        """Move to where a new loop begins, and return how many steps it has."""
        if self._empty_loop_due:
            self._empty_loop_due = self._resuming = False
            return 0
        if self.finished:
            self.jump(Position(self.epoch + 1, 0))
        elif not (self._resuming or plan.reading.repeat):
            self.jump(Position(self.epoch, 0))
        plan.require_even_tail(self.row)
        steps, self._end_row = plan.steps_from(self.row), plan.end_row
        if not steps:
            self.end_after(plan, 0)
        return steps

    def end_after(self, plan: Plan, steps: int) -> None:
        """The epoch turns out to have just `steps` more."""
        self._end_row = self.row + steps * plan.batch
        if not steps:
            self.finished, self._resuming = True, False

    def advance(self, plan: Plan) -> None:
        """Count one step as handed over."""
        self._resuming = False
        self.steps += 1
        self.row = row = self.row + plan.batch
        if row >= self._end_row:
            if plan.reading.repeat:
                self.epoch, self.row = plan.after(self.position, 0)
            else:
                self.row, self.finished = min(row, plan.rows), True
