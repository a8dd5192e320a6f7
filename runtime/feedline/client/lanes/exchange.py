"""Trades facts about lanes with the other ranks, through the dispatcher's cache."""

import hashlib
import json
import logging
import threading
from collections.abc import Callable

from feedline.client.cursor import Cursor
from feedline.client.lanes.book import Book
from feedline.errors import FeedlineError, PipelineError
from feedline.pipeline.plan import Plan
from feedline.wire import lanes_pb2 as lanes
from feedline.wire.news import decode_facts, encode_facts
from feedline.wire.rpc import DispatcherClient

log = logging.getLogger("feedline")

_CALL_SECONDS = 1.0
# For a small job. A larger one calls less often, so that the dispatcher's load stays the same.
_RELAXED_SECONDS = 0.25
_HURRIED_SECONDS = 0.02
_SMALL_JOB = 8
_LONGEST_PAUSE_SECONDS = 1.0
# Short of the time for which another rank will wait for our news.
_LONGEST_ASKED_SECONDS = 1.5


def stream_key(plan: Plan, *identity: str) -> bytes:
    """The same for all readers whose lanes are the same."""
    described = [identity, plan.outline.facts(), plan.reading.seed, plan.reading.repeat]
    return hashlib.sha256(json.dumps(described).encode()).digest()


def relaxed_pause(world_size: int, asked: float) -> float:
    """Between two trades that no step waits for. The dispatcher has `asked` for this long."""
    own = min(_RELAXED_SECONDS * max(1, world_size / _SMALL_JOB), _LONGEST_PAUSE_SECONDS)
    return max(own, min(asked, _LONGEST_ASKED_SECONDS))


class Exchange(threading.Thread):
    """Without it every answer is the same, only slower."""

    def __init__(
        self,
        client: DispatcherClient,
        key: bytes,
        plan: Plan,
        book: Book,
        cursor: Cursor,
        is_starving: Callable[[], bool],
        on_news: Callable[[PipelineError | None], None],
    ) -> None:
        """`on_news` gets the error if the news contradicts what we knew."""
        super().__init__(name="feedline-exchange", daemon=True)
        self._client, self._key, self._plan, self._book, self._cursor = client, key, plan, book, cursor
        self._is_starving, self._on_news = is_starving, on_news
        self._calling = threading.Lock()
        self._stopping = threading.Event()
        self._reachable = True
        self._asked_pause = 0.0

    def stop(self) -> None:
        self._stopping.set()

    def refresh(self) -> None:
        """Trade now, unless the dispatcher is known to be away."""
        if self._reachable and not self._stopping.is_set():
            self._trade(self._cursor.epoch)

    def run(self) -> None:
        traded_at, scale = None, max(1, self._plan.reading.world_size / _SMALL_JOB)
        while not self._stopping.is_set():
            epochs, position = set(self._book.untold_epochs()), self._cursor.position
            current, starving = self._cursor.current_epoch, self._is_starving()
            if starving or position != traded_at or not self._reachable:
                epochs.add(current)
            for epoch in sorted(epochs):
                self._trade(epoch)
            traded_at = position
            hurried = self._reachable and (starving or self._book.has_idle_rank(self._plan, current))
            if hurried:
                self._stopping.wait(min(scale * _HURRIED_SECONDS, _LONGEST_PAUSE_SECONDS))
            else:
                self._stopping.wait(relaxed_pause(self._plan.reading.world_size, self._asked_pause))
        # The others may still be reading, and need to know where our lanes end.
        for epoch in self._book.untold_epochs() if self._reachable else ():
            self._trade(epoch)
        with self._calling:
            self._client.close()

    def _trade(self, epoch: int) -> None:
        position = self._cursor.position
        row = self._book.lane_row(self._plan, position) if epoch == position.epoch else 0
        with self._calling:
            told = self._book.tell(self._plan, epoch, row)
            facts = [encode_facts(lane, news) for lane, news in told.items()]
            request = lanes.TradeRequest(stream=self._key, epoch=epoch, row=row, facts=facts)
            try:
                response, self._reachable = self._client.trade_facts(request, _CALL_SECONDS), True
            except FeedlineError as error:
                log.debug("no news of the other ranks' lanes: %s", error)
                self._reachable = False
                return
        self._asked_pause = response.pause_seconds
        try:
            for each in response.facts:
                if each.lane < self._plan.lanes:
                    self._book.note(epoch, each.lane, decode_facts(each), firsthand=False)
        except PipelineError as error:
            self._on_news(error)
        else:
            self._on_news(None)
