"""What the sessions of one process share."""

import queue
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from feedline.service.catalog import Catalog
from feedline.wire import control_pb2 as control
from feedline.wire.buffers import BufferPool
from feedline.wire.lobby import Lobby
from feedline.wire.refusals import RefusalLog

if TYPE_CHECKING:
    from feedline.service.session import Session

MAX_UNGREETED = 256


@dataclass
class ProcessContext:
    worker_id: str
    device: str
    incarnation: int
    catalog: Catalog
    # Sessions that need the main thread. None only wakes it.
    runnable: "queue.SimpleQueue[Session | None]" = field(default_factory=queue.SimpleQueue)
    buffers: BufferPool = field(default_factory=lambda: BufferPool(spare=4))
    totals: control.Totals = field(default_factory=control.Totals)
    totals_lock: threading.Lock = field(default_factory=threading.Lock)  # among the sending threads
    refusals: RefusalLog = field(default_factory=RefusalLog)
    ungreeted: Lobby = field(default_factory=lambda: Lobby(MAX_UNGREETED))
    _steps: float = 0.0

    def count_steps(self, steps: float) -> None:
        """A lane's block is a fraction of a step."""
        self._steps += steps
        self.totals.steps = round(self._steps)
