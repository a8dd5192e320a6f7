"""Tells us that an object has changed. kopf keeps the watches open, and does nothing else."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from typing import Any

import kopf

from feedline_operator.api.kinds import Key, Kind

Listener = Callable[[Kind, Key, Mapping[str, str]], None]
"""Takes the kind, key and labels of an object that was listed, added, changed or deleted."""


async def watch(selectors: Mapping[Kind, str | None], listener: Listener, stop: asyncio.Event) -> None:
    """Watches each kind under its label selector until `stop`, SIGTERM or SIGINT. Raises if it cannot.

    On its way out, kopf cancels every task that began after it. The process should end then.
    """
    registry = kopf.OperatorRegistry()
    settings = _settings()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    @kopf.on.cleanup(registry=registry)
    async def on_exit(**_: Any) -> None:
        stop.set()  # after a signal, kopf would otherwise wait 5 s for its own waiter on this flag

    for kind, selector in selectors.items():
        _register(registry, kind, listener)
        if selector is not None:
            settings.watching.label_selectors[kind.group, kind.version, kind.plural] = selector
    await kopf.operator(
        registry=registry,
        settings=settings,
        clusterwide=True,
        standalone=True,
        # kopf's own choice needs a passwd entry for our uid.
        identity=socket.gethostname(),  # type: ignore[arg-type]
        stop_flag=stop,
    )


def _register(registry: kopf.OperatorRegistry, kind: Kind, listener: Listener) -> None:
    # Other kinds of handler write finalizers or annotations, and a return value would go into the status.
    @kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)
    async def on_event(body: kopf.Body, **_: Any) -> None:
        listener(kind, Key(body.metadata["namespace"], body.metadata["name"]), body.metadata.labels)


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need to read CRDs and namespaces
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    settings.watching.chunk_size = 250
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 300  # must be an int: it goes into a query as it is
    settings.watching.client_timeout = 330
    return settings
