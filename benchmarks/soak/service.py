"""A dispatcher and workers, started from the command line, each behind a proxy."""

import socket
import threading
from collections.abc import Mapping
from pathlib import Path

import psutil

from benchmarks.soak.proxy import Proxy, read_data_frame, read_http2_frame
from feedline.service.lifetime import kill_group
from feedline.service.owner import OwnedServer
from feedline.wire.address import LOOPBACK, Address

# Readers dial the advertised host at the worker's own port, so its proxy needs another loopback address.
_PROXY_HOST = "127.0.0.2"
_QUIET = "--log-level=error"
_ROOT = Path(__file__).resolve().parents[2]


class Worker:
    def __init__(self, dispatcher: Address, pipelines: Mapping[str, str], processes: int) -> None:
        # Held for as long as the proxy lives, so that the port never passes to a stranger.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((LOOPBACK, 0))
        target = Address(*self._reservation.getsockname())
        self.proxy = Proxy(Address(_PROXY_HOST, target.port), read_data_frame)
        self.proxy.target = target
        self.server = OwnedServer(
            [
                *("worker", f"--dispatcher={dispatcher}", f"--processes={processes}", f"--path={_ROOT}"),
                *("--port=0", f"--data-port={target.port}", f"--advertise-host={_PROXY_HOST}", _QUIET),
                *(f"--pipeline={name}={entrypoint}" for name, entrypoint in pipelines.items()),
            ]
        )
        self.pid = self.server.process.pid
        self.signalled = threading.Lock()
        """Held by a fault, since a signal to a worker that is frozen or dying would prove nothing."""

    def __str__(self) -> str:
        return f"worker {self.pid}"

    def processes(self) -> list[psutil.Process]:
        """Oldest first."""
        return sorted(psutil.Process(self.pid).children(), key=lambda each: (each.create_time(), each.pid))

    def signal_all(self, number: int) -> None:
        kill_group(self.pid, number)

    def close(self) -> None:
        self.server.kill()
        self.proxy.close()
        self._reservation.close()


class Service:
    def __init__(self, pipelines: Mapping[str, str]) -> None:
        self._pipelines = pipelines
        self.proxy = Proxy(Address(LOOPBACK, 0), read_http2_frame)
        self.address = str(self.proxy.address)
        self.dispatcher: OwnedServer | None = None
        self.workers: list[Worker] = []

    def start_dispatcher(self) -> None:
        self.dispatcher = OwnedServer(["dispatcher", "--port=0", _QUIET])
        self.proxy.target = self.dispatcher.wait_until_ready()

    def kill_dispatcher(self) -> None:
        self.proxy.target = None
        if self.dispatcher:
            self.dispatcher.kill()

    def add_worker(self, processes: int = 1) -> Worker:
        """It is still starting."""
        self.workers.append(worker := Worker(self.proxy.address, self._pipelines, processes))
        return worker

    def remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.close()

    def close(self) -> None:
        for worker in list(self.workers):
            self.remove(worker)
        self.kill_dispatcher()
        self.proxy.close()
