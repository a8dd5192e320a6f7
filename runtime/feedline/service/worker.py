"""A worker: its ports, its processes and its heartbeats, from start to drain."""

import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from feedline.profiler.capture import Capture
from feedline.profiler.profiler_pb2 import XSpace
from feedline.profiler.service import Profiler
from feedline.service.acceptor import Acceptor
from feedline.service.announcer import Announcer
from feedline.service.metrics import metrics_page, worker_metrics
from feedline.service.server import Ports, Server
from feedline.service.supervisor import Supervisor
from feedline.service.tf_pipelines import OwnPipelines
from feedline.service.tracing import trace_worker
from feedline.tfdata.worker import TfWorker
from feedline.wire import control_pb2 as control
from feedline.wire import data_pb2 as data
from feedline.wire.address import Address, is_wildcard

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# Time to reach the processes, so that all record from the start.
_CAPTURE_LEAD_SECONDS = 0.05


@dataclass(frozen=True)
class WorkerConfig:
    dispatcher: Address
    ports: Ports
    data_port: int
    advertise_host: str | None
    processes: int
    drain_seconds: float
    profiler: bool
    process: data.ProcessConfig
    """What each process is told, less who it is."""


class Worker:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        hostname = re.sub(r"[^A-Za-z0-9-]", "-", socket.gethostname().partition(".")[0])
        self.id = f"{hostname[-63:]}-{secrets.token_hex(4)}"
        self._stop_requests = 0
        self._pipelines = sorted(config.process.pipelines)
        process = data.ProcessConfig(worker_id=self.id, supervisor_pid=os.getpid())
        process.MergeFrom(config.process)
        assert bool(process.tls_dir) == bool(config.ports.credentials.identity()), (
            "the ports must agree on TLS"
        )
        self._supervisor = Supervisor(process, config.processes)
        captures = Profiler(self._trace if config.profiler else None, _CAPTURE_LEAD_SECONDS)
        metrics = metrics_page("worker", captures, lambda: worker_metrics(self._describe()))
        self._server = Server(config.ports, captures, metrics)
        self._tf: TfWorker | None = None
        if not config.ports.credentials.identity():  # which TensorFlow's readers could not match
            pipelines = OwnPipelines(config.dispatcher, self.id, self._pipelines)
            self._tf = TfWorker(self._server, self.id, config.dispatcher, pipelines)
        self._acceptor = Acceptor(
            Address(config.ports.host, config.data_port), self.id, config.ports.credentials
        )
        self._announcer = Announcer(config.dispatcher, config.ports.credentials, self._describe)

    def stop(self) -> None:
        """Drain, or on a second call stop at once. Safe in a signal handler."""
        self._stop_requests += 1

    def run(self, on_ready: Callable[[Address], None]) -> None:
        """Serve until stopped, on the main thread. Raises the reason if the pipelines cannot be loaded."""
        with ExitStack() as cleanup:
            self._server.start()
            cleanup.callback(self._server.stop)
            cleanup.callback(self._announcer.leave)
            cleanup.callback(self._supervisor.stop)
            with closing(self._acceptor):
                self._serve(on_ready)
            self._drain()

    def _serve(self, on_ready: Callable[[Address], None]) -> None:
        supervisor, announcer, announced = self._supervisor, self._announcer, False
        while not self._stop_requests:
            supervisor.tend()
            if supervisor.started and announcer.ident is None:
                announcer.start()
            self._server.set_ready(announcer.accepted and supervisor.ready_processes > 0)
            if announcer.accepted and not announced:
                announced = True
                log.info(
                    "worker %s serves %s on data port %d, with %d processes",
                    self.id,
                    ", ".join(self._pipelines),
                    self._acceptor.port,
                    self._config.processes,
                )
                on_ready(self._server.address)
            self._acceptor.poll(_POLL_SECONDS, supervisor.hand_over)

    def _drain(self) -> None:
        log.info("draining")
        self._server.set_ready(False)
        self._announcer.hurry()
        self._supervisor.drain()
        if self._tf:
            self._tf.drain()
        deadline = time.monotonic() + self._config.drain_seconds
        while (self._supervisor.running or (self._tf and self._tf.busy)) and self._stop_requests < 2:
            if time.monotonic() >= deadline:
                log.warning("the drain timed out; readers will ask other workers for the unfinished steps")
                return
            time.sleep(_POLL_SECONDS)
            self._supervisor.tend()

    def _trace(self, capture: Capture) -> XSpace:
        return trace_worker(self.id, self._supervisor.tracers(), capture)

    def _describe(self) -> control.Worker:
        config, supervisor = self._config, self._supervisor
        host = config.advertise_host or ("" if is_wildcard(config.ports.host) else config.ports.host)
        return control.Worker(
            address=control.WorkerAddress(
                id=self.id, host=host, data_port=self._acceptor.port, processes=config.processes
            ),
            control_port=self._server.address.port,
            pid=os.getpid(),
            pipelines=self._pipelines,
            ready_processes=supervisor.ready_processes,
            restarts=supervisor.restarts,
            draining=self._stop_requests > 0,
            totals=supervisor.totals(),
            memory_bytes=supervisor.memory_bytes(),
        )
