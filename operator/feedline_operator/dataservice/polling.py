"""Asks each dispatcher that is up for its load, apart from the passes, so that a silent one delays nobody."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
from pydantic import ValidationError
from yarl import URL

from feedline_operator.api.dataservice import DataService
from feedline_operator.api.kinds import Key
from feedline_operator.dataservice.load import Load
from feedline_operator.dataservice.names import HTTP_PORT
from feedline_operator.dataservice.tracking import Reading, Track

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
# Asking hundreds at once would hold up the passes, so each round is taken in this many turns.
_TURNS = 20
_TIMEOUT_SECONDS = 5.0
_MAX_PAGE_BYTES = 65_536


@dataclass
class _Followed:
    track: Track
    turn: int
    url: URL | None = None
    asking: bool = False


class Dispatchers:
    def __init__(self, *, port: int = HTTP_PORT, interval: float = POLL_SECONDS) -> None:
        self._port = port
        self._interval = interval
        self._followed: dict[Key, _Followed] = {}
        self._turns = itertools.cycle(range(_TURNS))

    def follow(self, service: DataService, host: str | None, *, keep_one: bool = False) -> Reading:
        """What is known so far. From now on `host` is polled, unless it is None."""
        now = time.monotonic()
        followed = self._followed.get(service.key)
        if followed is None or followed.track.uid != service.metadata.uid:
            followed = self._followed[service.key] = _Followed(Track.resume(service, now), next(self._turns))
        followed.url = URL.build(scheme="http", host=host, port=self._port, path="/load") if host else None
        track = followed.track.under(service, keep_one=keep_one)
        followed.track = track if host else track.without_dispatcher(now)
        return followed.track.reading

    def forget(self, key: Key) -> None:
        self._followed.pop(key, None)

    async def poll(self, wake: Callable[[Key], None]) -> None:
        """Calls `wake` for each resource whose reading changes. Runs until it is cancelled."""
        session = aiohttp.ClientSession(
            # With a limit, silent dispatchers could hold every connection.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
            auto_decompress=False,
        )
        async with session, asyncio.TaskGroup() as group:
            for turn in itertools.cycle(range(_TURNS)):
                for key, followed in self._followed.items():
                    if followed.turn == turn and followed.url and not followed.asking:
                        followed.asking = True
                        group.create_task(self._ask(session, key, followed, wake))
                await asyncio.sleep(self._interval / _TURNS)

    async def _ask(
        self, session: aiohttp.ClientSession, key: Key, followed: _Followed, wake: Callable[[Key], None]
    ) -> None:
        url, load = followed.url, None
        try:
            load = await _fetch(session, url) if url else None
        except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
            if followed.track.answered:
                log.info("DataService %s: no load figures from %s: %r", key, url, error)
        followed.asking = False
        if url and followed.url == url:
            before = followed.track.reading
            followed.track = followed.track.after(load, time.monotonic())
            if followed.track.reading != before:
                wake(key)


async def _fetch(session: aiohttp.ClientSession, url: URL) -> Load:
    async with session.get(url, allow_redirects=False, raise_for_status=True) as response:
        page = b""
        while chunk := await response.content.read(_MAX_PAGE_BYTES - len(page)):
            page += chunk
    return Load.model_validate_json(page)
