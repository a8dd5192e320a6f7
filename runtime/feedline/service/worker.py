"""A worker: its ports, its processes and its heartbeats, from start to drain."""

import ipaddress
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from feedline.service.acceptor import Acceptor
from feedline.service.announcer import Announcer
from feedline.service.server import Ports, Server
from feedline.service.specs import PipelineSpecs
from feedline.service.supervisor import Supervisor
from feedline.wire import control_pb2 as control
from feedline.wire import data_pb2 as data
from feedline.wire.address import Address

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class WorkerConfig:
    dispatcher: Address
    pipelines: PipelineSpecs
    path: Sequence[str]
    ports: Ports
    data_port: int
    advertise_host: str | None
    processes: int
    drain_seconds: float
    abandon_seconds: float
    log_level: str


class Worker:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        hostname = re.sub(r"[^A-Za-z0-9-]", "-", socket.gethostname().partition(".")[0])
        self.id = f"{hostname[-63:]}-{secrets.token_hex(4)}"
        self._stop_requests = 0
        self._server = Server(config.ports)
        self._acceptor = Acceptor(Address(config.ports.host, config.data_port), self.id)
        self._announcer = Announcer(config.dispatcher)

    def stop(self) -> None:
        """Drain, or on a second call stop at once. Safe in a signal handler."""
        self._stop_requests += 1

    def run(self, on_ready: Callable[[Address], None]) -> None:
        """Serve until stopped, on the main thread. Raises the reason if the pipelines cannot be loaded."""
        config = self._config
        process_config = data.ProcessConfig(
            worker_id=self.id,
            pipelines=config.pipelines,
            path=config.path,
            supervisor_pid=os.getpid(),
            log_level=config.log_level,
            abandon_seconds=config.abandon_seconds,
        )
        with ExitStack() as cleanup:
            self._server.start()
            cleanup.callback(self._server.stop)
            cleanup.callback(self._announcer.leave)
            supervisor = Supervisor(process_config, config.processes)
            cleanup.callback(supervisor.stop)
            try:
                self._serve(supervisor, on_ready)
            finally:
                self._acceptor.close()
            self._drain(supervisor)

    def _serve(self, supervisor: Supervisor, on_ready: Callable[[Address], None]) -> None:
        announced = False
        while not self._stop_requests:
            self._acceptor.poll(_POLL_SECONDS, supervisor.hand_over)
            supervisor.tend()
            if supervisor.started:
                self._announcer.announce(self._describe(supervisor))
            self._server.set_ready(self._announcer.accepted and supervisor.ready_processes > 0)
            if self._announcer.accepted and not announced:
                announced = True
                log.info(
                    "worker %s serves %s on data port %d, with %d processes",
                    self.id,
                    ", ".join(self._config.pipelines),
                    self._acceptor.port,
                    self._config.processes,
                )
                on_ready(self._server.address)

    def _drain(self, supervisor: Supervisor) -> None:
        log.info("draining")
        self._server.set_ready(False)
        supervisor.drain()
        deadline = time.monotonic() + self._config.drain_seconds
        while supervisor.running and self._stop_requests < 2:
            if supervisor.started:
                self._announcer.announce(self._describe(supervisor))
            if time.monotonic() >= deadline:
                log.warning("the drain timed out; readers will ask other workers for the unfinished steps")
                return
            time.sleep(_POLL_SECONDS)
            supervisor.tend()

    def _describe(self, supervisor: Supervisor) -> control.Worker:
        config = self._config
        host = config.advertise_host or ("" if _is_wildcard(config.ports.host) else config.ports.host)
        return control.Worker(
            address=control.WorkerAddress(
                id=self.id, host=host, data_port=self._acceptor.port, processes=config.processes
            ),
            control_port=self._server.address.port,
            pid=os.getpid(),
            pipelines=sorted(config.pipelines),
            ready_processes=supervisor.ready_processes,
            restarts=supervisor.restarts,
            draining=self._stop_requests > 0,
            totals=supervisor.totals(),
        )


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False
