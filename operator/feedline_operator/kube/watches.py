"""Tells us that one of our resources has changed. kopf keeps those watches open, and does nothing else."""

import asyncio
import concurrent.futures
import socket
from collections.abc import Callable, Collection, Mapping
from typing import Any

import kopf

from feedline_operator.api.kinds import Key, Kind
from feedline_operator.kube.connection import Connection
from feedline_operator.kube.health import WatchHealth

Listener = Callable[[Kind, Key, Mapping[str, str]], None]
"""Takes the kind, key and labels of an object that was listed, added, changed or deleted."""

_LOGIN_PAUSE_SECONDS = 1.0


async def watch_resources(
    connection: Connection,
    health: WatchHealth,
    kinds: Collection[Kind],
    namespaces: Collection[str],
    listener: Listener,
) -> None:
    """Watches `namespaces`, or all if there are none, until it is cancelled or kopf gives up and raises.

    kopf gets a thread and an event loop of its own. On ours it would take the signals, and cancel our tasks
    on its way out.
    """
    loop = asyncio.get_running_loop()
    registry = kopf.OperatorRegistry()
    _register_login(registry, connection, health)
    for kind in kinds:
        _register_watch(registry, kind, lambda *change: loop.call_soon_threadsafe(listener, *change))
    stop: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def run_kopf() -> None:
        await kopf.operator(
            registry=registry,
            settings=_settings(health.round_seconds),
            clusterwide=not namespaces,
            namespaces=namespaces,
            standalone=True,
            # kopf's own choice needs a passwd entry for our uid.
            identity=socket.gethostname(),  # type: ignore[arg-type]
            stop_flag=asyncio.wrap_future(stop),
        )

    try:
        await asyncio.to_thread(asyncio.run, run_kopf())
    finally:
        if stop.set_running_or_notify_cancel():
            stop.set_result(None)


def _register_login(registry: kopf.OperatorRegistry, connection: Connection, health: WatchHealth) -> None:
    pause = 0.0

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.AiohttpSession:
        nonlocal pause
        await asyncio.sleep(pause)  # kopf comes back at once after each 401
        pause = _LOGIN_PAUSE_SECONDS
        return kopf.AiohttpSession(server=connection.server, aiohttp_session=connection.session(health))


def _register_watch(registry: kopf.OperatorRegistry, kind: Kind, report: Callable[..., object]) -> None:
    # Other kinds of handler write finalizers or annotations, and a return value would go into the status.
    @kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)
    async def on_event(body: kopf.Body, **_: Any) -> None:
        report(kind, Key(body.metadata["namespace"], body.metadata["name"]), dict(body.metadata.labels))


def _settings(round_seconds: int) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need to read CRDs and namespaces
    settings.queueing.idle_timeout = 0.5  # for so long, kopf holds on to each object that it has seen
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    settings.networking.error_backoffs = [1] * 5 + [2] * 60
    settings.watching.chunk_size = 100
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = round_seconds  # must be an int: it goes into a query as it is
    settings.watching.client_timeout = settings.watching.inactivity_timeout = round_seconds + 10
    return settings
