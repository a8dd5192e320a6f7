"""Puts the operator together and runs it until it is told to stop."""

import asyncio
import logging
import signal
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from feedline_operator.api.kinds import Key, Kind
from feedline_operator.config import OperatorConfig
from feedline_operator.controller import Controller
from feedline_operator.dataservice.reconciler import DataServiceReconciler
from feedline_operator.kube.client import ApiError, Client, connect
from feedline_operator.kube.watches import watch
from feedline_operator.objects.metadata import MANAGED_BY_LABEL, MANAGER
from feedline_operator.probes import serve_probes
from feedline_operator.tpujob.reconciler import TPUJobReconciler

log = logging.getLogger(__name__)

_STARTUP_POLL_SECONDS = 1.0


class Manager:
    def __init__(self, client: Client, config: OperatorConfig) -> None:
        self._client = client
        self._controllers: list[Controller[Any]] = [
            Controller(client, DataServiceReconciler(client, config)),
            Controller(client, TPUJobReconciler(client)),
        ]

    async def why_unready(self) -> str | None:
        try:
            for controller in self._controllers:
                if not await self._client.serves(controller.kind):
                    return f"the {controller.kind.name} CRD is not installed"
        except ApiError as error:
            return str(error)
        return None

    async def run(self, stop: asyncio.Event) -> None:
        # kopf never watches a kind that was missing when it started.
        if not await self._wait_until_ready(stop):
            return
        log.info("watching all namespaces")
        async with asyncio.TaskGroup() as group:
            tasks = [task for controller in self._controllers for task in controller.start(group)]
            await watch(self._watched_kinds(), self._notice, stop)
            for task in tasks:
                task.cancel()

    async def _wait_until_ready(self, stop: asyncio.Event) -> bool:
        reported = None
        while reason := await self.why_unready():
            if reason != reported:
                log.warning("waiting: %s", reason)
                reported = reason
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _STARTUP_POLL_SECONDS)
                return False
        return True

    def _watched_kinds(self) -> dict[Kind, str | None]:
        """Children are watched by our label. Resources and their inputs are users' own, and have none."""
        selectors: dict[Kind, str | None] = {}
        for controller in self._controllers:
            for kind in controller.reconciler.child_kinds:
                selectors.setdefault(kind, f"{MANAGED_BY_LABEL}={MANAGER}")
            selectors |= dict.fromkeys((controller.kind, *controller.reconciler.input_kinds))
        return selectors

    def _notice(self, kind: Kind, key: Key, labels: Mapping[str, str]) -> None:
        for controller in self._controllers:
            controller.notice(kind, key, labels)


async def run_operator(config: OperatorConfig, probe_host: str, probe_port: int) -> None:
    stop = asyncio.Event()
    # These serve until kopf starts and installs its own.
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with connect() as client:
        manager = Manager(client, config)
        async with serve_probes(probe_host, probe_port, manager.why_unready):
            await manager.run(stop)
