"""A loader's position while a framework reads ahead of its training, and peeks before it."""

import copy
import functools
import logging
import threading
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from feedline.client.cursor import Cursor
from feedline.errors import FeedlineError

if TYPE_CHECKING:
    from feedline.client.loader import Loader

log = logging.getLogger("feedline")

_UNCOUNTED = (
    "%s, but Feedline is not told which batches are trained on, so it counts all that tf.data takes. That is "
    "too many under a prefetch, class_weight, a distribution strategy or Keras on JAX. Give fit "
    "loader.keras_callback(), and in a loop of your own iterate the loader itself"
)
_UNREPORTED = (
    "the loader's state is taken, and counts as not trained what tf.data has read outside a fit with "
    "loader.keras_callback(). Give the callback to every fit, and in a loop of your own iterate the loader"
)
_WITHIN_STEP = (
    "the loader's state is taken within a training step, and counts that step as not trained; if a callback "
    "takes it after the step, put loader.keras_callback() before that one"
)


class Mark(NamedTuple):
    """All that it takes to put a loader back where it was."""

    cursor: Cursor
    state: dict[str, Any]

    @classmethod
    def of(cls, loader: "Loader") -> "Mark":
        return cls(copy.copy(loader._cursor), loader._own_state())

    @property
    def epoch(self) -> int:
        return self.cursor.current_epoch

    def restore(self, loader: "Loader") -> None:
        loader.load_state_dict(self.state)
        # A load also has the next loop go on from there, where it might have restarted the epoch.
        for name in Cursor.__slots__:
            setattr(loader._cursor, name, getattr(self.cursor, name))


class ReadAhead:
    """The framework's threads read through `loop`. The trainer's thread says what it has trained on.

    Without such reports every step that is read counts, except that of a loop that reads only one.
    """

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader
        self._moving = threading.Lock()  # held while the loader moves, which may take long
        self._lock = threading.Lock()
        self._untrained: deque[Mark] = deque()  # from before each step. Outside training, only the first.
        self._latest: object = None  # the one loop that may go on
        self._token: object = None  # the loader's own for that loop
        self._loop_steps = 0
        self._uncounted = False  # steps were read outside training
        self._warnings: set[str] = set()
        self._reading = False
        self._training = False
        self.expects_reports = False
        self.in_step = False

    def loop(self) -> Iterator[Any]:
        """Like the loader's own, it tries again after an error."""
        with self._moving:
            latest = self._latest = object()
            # A loop that follows a whole epoch is the framework reading on.
            if not self._loader._cursor.finished:
                self._rewind()
                self._warn_of_peeks()
            elif not self.expects_reports:
                self._untrained.clear()
            batches = iter(self._loader)
            self._loop_steps = 0
        return map(list.pop, iter(functools.partial(self._read, batches, latest), []))

    def trained(self) -> Mark | None:
        """Where the training stands, if that may not be where the loader does. Never waits for a step."""
        with self._lock:
            self._forget_if_moved()
            if self._untrained and self.expects_reports:
                return copy.deepcopy(self._untrained[0])
            return Mark.of(self._loader) if self._training else None

    def warn_if_in_doubt(self) -> None:
        """For when the state is taken."""
        with self._lock:
            self._forget_if_moved()
            if self._uncounted and self.expects_reports:
                self._warn_once(_UNREPORTED)
            elif self._uncounted:
                self._warn_once(_UNCOUNTED, "the loader's state is taken")
            elif self.in_step and self._untrained:
                self._warn_once(_WITHIN_STEP)

    def count(self, steps: int) -> None:
        with self._lock:
            self.in_step = False
            for _ in range(min(steps, len(self._untrained))):
                self._untrained.popleft()

    def set_training(self, training: bool) -> None:
        """Either way, what has been read and not trained on will be read again."""
        with self._moving:
            self._latest = None
            self._rewind()
            self._training, self.in_step, self._uncounted = training, False, False

    def _read(self, batches: Iterator[Any], latest: object) -> list[Any]:
        """The next batch in a list, which is empty at the end."""
        with self._moving:
            if latest is not self._latest:
                raise FeedlineError("this iterator cannot go on: another has begun on its loader, or fit has")
            mark = self._begin_reading()
            try:
                return [next(batches)]
            except BaseException as error:
                with self._lock:
                    if self._untrained and self._untrained[-1] is mark:
                        self._untrained.pop()
                if isinstance(error, StopIteration):
                    return []
                raise
            finally:
                with self._lock:
                    self._reading, self._token = False, self._loader._handover.loop

    def _begin_reading(self) -> Mark | None:
        with self._lock:
            self._forget_if_moved()
            mark = None
            if self._training or not (self._loop_steps or self._untrained):
                self._untrained.append(mark := Mark.of(self._loader))
            elif not self.expects_reports:
                self._untrained.clear()
            self._reading, self._uncounted = True, not self._training
            self._loop_steps += 1
            return mark

    def _warn_of_peeks(self) -> None:
        """A peek through a prefetch looks like training. It costs nothing where the next loop starts over."""
        loader = self._loader
        if self.expects_reports:
            return
        if loader._cursor.row and loader._handover.loop is None:
            self._warn_once(_UNCOUNTED, "tf.data begins within an epoch")
        elif loader._repeat and self._loop_steps > 1:
            self._warn_once(_UNCOUNTED, f"an iterator was dropped after {self._loop_steps} batches")

    def _warn_once(self, message: str, *arguments: object) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message, *arguments)

    def _rewind(self) -> None:
        with self._lock:
            self._forget_if_moved()
            if self._untrained:
                self._untrained[0].restore(self._loader)
                self._untrained.clear()
                self._uncounted = False

    def _forget_if_moved(self) -> None:
        """The user's own `seek`, load or loop wins."""
        handover = self._loader._handover
        if not (self._reading or handover.closed or handover.loop is self._token):
            self._untrained.clear()
            self._uncounted = False
