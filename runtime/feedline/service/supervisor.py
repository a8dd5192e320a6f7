"""Keeps a worker's processes running."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

from feedline.errors import FeedlineError
from feedline.service.lifetime import describe_exit
from feedline.service.specs import IN_WORKER_VARIABLE
from feedline.wire import control_pb2 as control
from feedline.wire import data_pb2 as data
from feedline.wire import frames
from feedline.wire.channel import Channel
from feedline.wire.messages import decode_error
from feedline.wire.retry import Backoff

log = logging.getLogger(__name__)

# The user's own values win.
_PROCESS_ENVIRONMENT = {
    # There is a process for each core already.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Otherwise each process would walk a set of strings in its own order.
    "PYTHONHASHSEED": "0",
    # Copies of 8 MiB and more go past the cache, which saves reading the slot that they overwrite. glibc
    # would choose by the size of the cache, and virtual machines report that of their whole host.
    "GLIBC_TUNABLES": "glibc.cpu.x86_non_temporal_threshold=0x800000",
    "PYTHONUNBUFFERED": "1",
    IN_WORKER_VARIABLE: "1",
}


class Child:
    """One life of one process. It is a new interpreter, since forking after gRPC or CUDA is unsafe."""

    def __init__(self, config: data.ProcessConfig) -> None:
        ours, theirs = socket.socketpair()
        # Inherited, so that a Ctrl-C cannot interrupt the child before it has chosen to ignore them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "feedline.service.process", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_PROCESS_ENVIRONMENT | dict(os.environ),
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self.ready = False
        self.error: FeedlineError | None = None
        self.totals = control.Totals()
        self._channel = Channel(ours)
        with suppress(OSError):
            self._channel.send(config)
        self._listener = threading.Thread(target=self._listen, name="feedline-child", daemon=True)
        self._listener.start()

    def adopt(self, connection: socket.socket) -> None:
        """Hand a reader over. If the process is dead or far behind, the reader dials again."""
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, connection.fileno().to_bytes(4, sys.byteorder))
        with suppress(OSError):
            self._channel.socket.sendmsg([b"\0"], [rights], socket.MSG_DONTWAIT)

    def reap(self) -> None:
        self.process.kill()
        self.process.wait()
        self._channel.interrupt()
        self._listener.join()
        self._channel.close()

    def _listen(self) -> None:
        with suppress(OSError):
            while True:
                report = self._channel.receive(data.ProcessReport, frames.FROM_WORKER).header
                if report.HasField("error"):
                    self.error = decode_error(report.error)
                else:
                    self.ready, self.totals = True, report.totals


class Supervisor:
    """Call it from the main thread only: a child dies with the thread that started it."""

    def __init__(self, config: data.ProcessConfig, processes: int) -> None:
        self._config = config
        self._children = {index: self._spawn(index) for index in range(processes)}
        self._restart_at: dict[int, float] = {}
        self._backoffs = [Backoff(first=0.1, cap=10.0) for _ in range(processes)]
        self._past_totals = control.Totals()
        self._processes = processes
        self._draining = False
        self.started = False
        self.restarts = 0

    @property
    def ready_processes(self) -> int:
        return sum(child.ready for child in self._children.values())

    @property
    def running(self) -> bool:
        return bool(self._children)

    def totals(self) -> control.Totals:
        return _sum([self._past_totals, *(child.totals for child in self._children.values())])

    def hand_over(self, index: int, connection: socket.socket) -> None:
        if child := self._children.get(index):
            child.adopt(connection)

    def tend(self) -> None:
        """Restart what has died. Raises the reason if a process dies before the worker has ever served."""
        for index, child in list(self._children.items()):
            # One that has failed may never exit, if the user's module started a thread.
            if child.process.poll() is not None or child.error:
                self._bury(index, child)
        for index, due in list(self._restart_at.items()):
            if time.monotonic() >= due:
                del self._restart_at[index]
                self._children[index] = self._spawn(index)
                self.restarts += 1
        self.started = self.started or self.ready_processes == self._processes

    def drain(self) -> None:
        self._draining = True
        self._restart_at.clear()
        for child in self._children.values():
            child.process.terminate()

    def stop(self) -> None:
        while self._children:
            self._children.popitem()[1].reap()

    def _spawn(self, index: int) -> Child:
        self._config.index = index
        return Child(self._config)

    def _bury(self, index: int, child: Child) -> None:
        self._children.pop(index).reap()
        self._past_totals = _sum([self._past_totals, child.totals])
        if self._draining:
            return
        ending = f"process {index} (pid {child.process.pid}) {describe_exit(child.process.returncode)}"
        if not self.started and not child.ready:
            raise child.error or FeedlineError(f"{ending} while it loaded the pipelines")
        log.warning("%s%s; restarting it", ending, f": {child.error}" if child.error else "")
        backoff = self._backoffs[index]
        if child.ready:
            backoff.reset()
        self._restart_at[index] = time.monotonic() + (0 if child.ready else backoff.next_delay())


def _sum(parts: list[control.Totals]) -> control.Totals:
    return control.Totals(
        steps=sum(part.steps for part in parts),
        bytes=sum(part.bytes for part in parts),
        busy_seconds=sum(part.busy_seconds for part in parts),
    )
