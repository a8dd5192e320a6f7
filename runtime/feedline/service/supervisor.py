"""Keeps a worker's processes running."""

import array
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from feedline.errors import FeedlineError
from feedline.service.environment import PROCESS_ENVIRONMENT
from feedline.service.lifetime import describe_exit
from feedline.wire import control_pb2 as control
from feedline.wire import data_pb2 as data
from feedline.wire import frames
from feedline.wire.channel import Channel
from feedline.wire.identity import Identity
from feedline.wire.messages import decode_error, encode_costs, sum_costs
from feedline.wire.retry import Backoff

log = logging.getLogger(__name__)

# The byte that comes with a socket, and says what it is for.
FOR_READER, FOR_TRACE = b"R", b"T"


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
                env=PROCESS_ENVIRONMENT | dict(os.environ),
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

    def adopt(
        self, connection: socket.socket, purpose: bytes = FOR_READER, identity: Identity | None = None
    ) -> None:
        """Hand a socket over. If the process is dead or far behind, its other end sees it close.

        The certificates go with it, so that a process that starts while their folder is broken has the last
        good ones too.
        """
        with suppress(OSError), ExitStack() as exports:
            fds = array.array("i", [connection.fileno()])
            if identity:
                fds.append(exports.enter_context(identity.exported()))
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)
            self._channel.socket.sendmsg([purpose], [rights], socket.MSG_DONTWAIT)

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
    """Only the main thread may `tend` it, since a child dies with the thread that started it."""

    def __init__(self, config: data.ProcessConfig, processes: int) -> None:
        self._config = config
        self._lock = threading.Lock()  # held to change `_children`, and to read it from another thread
        self._children: dict[int, Child] = {}
        self._restart_at = dict.fromkeys(range(processes), 0.0)
        self._backoffs = [Backoff(first=0.1, cap=10.0) for _ in range(processes)]
        self._past_totals = control.Totals()
        self._processes = processes
        self._draining = False
        self.started = False
        self.restarts = 0

    @property
    def ready_processes(self) -> int:
        with self._lock:
            return sum(child.ready for child in self._children.values())

    @property
    def running(self) -> bool:
        return bool(self._children)

    def totals(self) -> control.Totals:
        with self._lock:
            return _sum([self._past_totals, *(child.totals for child in self._children.values())])

    def memory_bytes(self) -> int:
        with self._lock:
            return sum(_resident_bytes(child.process.pid) for child in self._children.values())

    def tracers(self) -> dict[int, Callable[[socket.socket], None]]:
        with self._lock:
            return {index: partial(child.adopt, purpose=FOR_TRACE) for index, child in self._children.items()}

    def hand_over(self, index: int, connection: socket.socket, identity: Identity | None) -> None:
        if child := self._children.get(index):
            child.adopt(connection, identity=identity)

    def tend(self) -> None:
        """Start what is missing. Raises the reason if a process dies before the worker has ever served."""
        for index, child in list(self._children.items()):
            # One that has failed may never exit, if the user's module started a thread.
            if child.process.poll() is not None or child.error:
                self._bury(index, child)
        for index, due in list(self._restart_at.items()):
            if time.monotonic() >= due:
                del self._restart_at[index]
                self._config.index = index
                child = Child(self._config)
                with self._lock:
                    self._children[index] = child
        self.started = self.started or self.ready_processes == self._processes

    def drain(self) -> None:
        self._draining = True
        self._restart_at.clear()
        for child in self._children.values():
            child.process.terminate()

    def stop(self) -> None:
        for child in self._children.values():
            child.reap()

    def _bury(self, index: int, child: Child) -> None:
        child.reap()
        with self._lock:
            del self._children[index]
            self._past_totals = _sum([self._past_totals, child.totals])
        if self._draining:
            return
        ending = f"process {index} (pid {child.process.pid}) {describe_exit(child.process.returncode)}"
        if not self.started and not child.ready:
            raise child.error or FeedlineError(f"{ending} while it loaded the pipelines")
        log.warning("%s%s; restarting it", ending, f": {child.error}" if child.error else "")
        self.restarts += 1
        backoff = self._backoffs[index]
        if child.ready:
            backoff.reset()
        self._restart_at[index] = time.monotonic() + (0 if child.ready else backoff.next_delay())


def _resident_bytes(pid: int) -> int:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _sum(parts: list[control.Totals]) -> control.Totals:
    return control.Totals(
        steps=sum(part.steps for part in parts),
        bytes=sum(part.bytes for part in parts),
        busy_seconds=sum(part.busy_seconds for part in parts),
        send_seconds=sum(part.send_seconds for part in parts),
        failures=sum(part.failures for part in parts),
        costs={
            name: encode_costs(sum_costs(part.costs[name] for part in parts if name in part.costs))
            for name in {name for part in parts for name in part.costs}
        },
    )
