"""The faults. Each lasts until the service has recovered, and says what it did, or None if it missed."""

import random
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from benchmarks.soak.checker import Violation
from benchmarks.soak.job import Job
from benchmarks.soak.pipelines import WORLD_SIZES
from benchmarks.soak.proxy import Harm, Order, Proxy
from benchmarks.soak.service import Service, Worker
from benchmarks.soak.trial import Trial

_AIM_SECONDS = 3.0
# Around the reader's patience with a step, its check of a silent connection, and the dispatcher's expiry.
_PAUSES = (0.2, 0.2, 0.6, 0.6, 1.5, 1.5, 3.5, 7.0)


class Saboteur:
    """The service's first worker is never ended, and nor is its first process, so that growth can show."""

    def __init__(self, service: Service, jobs: Sequence[Job], trial: Trial) -> None:
        self._service, self._trial = service, trial
        self._resumed = {job: threading.Lock() for job in jobs if job.spec.resumed}
        self._dispatcher = threading.Lock()

    # --- Connections

    def cut(self, rng: random.Random) -> str | None:
        return self._harm_worker(rng, rng.choice(("close", "reset")))

    def stall(self, rng: random.Random) -> str | None:
        return self._harm_worker(rng, "stall")

    def black_hole(self, rng: random.Random) -> str | None:
        return self._harm_worker(rng, "black hole")

    def black_hole_greeting(self, rng: random.Random) -> str | None:
        """Cuts a connection, to have the reader make another."""
        greeting, cut = Order("black hole", rng.random(), greeting=True), Order("reset", rng.random())
        worker = rng.choice(self._service.workers)
        worker.proxy.place(greeting)
        self._carry_out(cut, worker.proxy)
        return self._await(greeting, worker.proxy) and f"{worker}: {greeting.struck}"

    def harm_control(self, rng: random.Random) -> str | None:
        harm: Harm = rng.choice(("reset", "stall", "black hole"))
        order = Order(harm, rng.random(), rng.choice(_PAUSES))
        return self._carry_out(order, self._service.proxy) and order.struck

    def _harm_worker(self, rng: random.Random, harm: Harm) -> str | None:
        order = Order(harm, rng.random(), rng.choice(_PAUSES))
        worker = rng.choice(self._service.workers)
        length = f", for {order.seconds} s" if harm == "stall" else ""
        return self._carry_out(order, worker.proxy) and f"{worker}: {order.struck}{length}"

    def _carry_out(self, order: Order, proxy: Proxy) -> bool | None:
        proxy.place(order)
        return self._await(order, proxy)

    def _await(self, order: Order, proxy: Proxy) -> bool | None:
        self._trial.within(_AIM_SECONDS, lambda: order.tunnel)
        proxy.withdraw(order)
        if not (tunnel := order.tunnel) or not self._trial.within(_AIM_SECONDS, lambda: order.struck):
            return None
        if order.harm == "stall":
            self._trial.sleep(order.seconds)
        elif order.harm == "black hole":
            self._trial.expect("a client to give up a black-holed connection", lambda: tunnel.abandoned)
        return True

    # --- Workers

    def freeze(self, rng: random.Random) -> str | None:
        seconds = rng.choice(_PAUSES)
        with self._at_work(self._service.workers, rng) as worker:
            if worker:
                worker.signal_all(signal.SIGSTOP)
                self._trial.sleep(seconds)
                worker.signal_all(signal.SIGCONT)
            return worker and f"{worker}, for {seconds} s"

    def kill_worker(self, rng: random.Random) -> str | None:
        with self._at_work(self._service.workers[1:], rng) as worker:
            if worker:
                worker.signal_all(signal.SIGKILL)
                worker.server.process.wait()
                self._service.remove(worker)
            return worker and str(worker)

    def drain_worker(self, rng: random.Random) -> str | None:
        with self._at_work(self._service.workers[1:], rng) as worker:
            if worker:
                worker.server.process.terminate()
                self._trial.expect(f"{worker} to drain", lambda: not worker.server.alive)
                if status := worker.server.process.returncode:
                    raise Violation(f"error: {worker} ended its drain with status {status}")
                self._service.remove(worker)
            return worker and str(worker)

    def kill_process(self, rng: random.Random) -> str | None:
        with self._at_work(self._service.workers, rng) as worker:
            if not worker:
                return None
            *others, victim = worker.processes()
            if not _has_readers(victim):
                return None
            victim.kill()
            self._trial.expect(
                f"readers to return to {worker}",
                lambda: any(map(_has_readers, set(worker.processes()) - {*others, victim})),
            )
            return f"process {victim.pid} of {worker}"

    def add_worker(self, rng: random.Random) -> str | None:
        worker = self._service.add_worker()
        self._trial.expect(f"{worker} to deliver a step", lambda: worker.proxy.data_frames)
        return str(worker)

    @contextmanager
    def _at_work(self, workers: list[Worker], rng: random.Random) -> Iterator[Worker | None]:
        """One that has delivered a step just now, and that no other fault may signal meanwhile."""
        for worker in rng.sample(workers, len(workers)):
            if worker.proxy.data_frames and worker.signalled.acquire(blocking=False):
                try:
                    yield worker if self._delivers(worker.proxy) else None
                finally:
                    worker.signalled.release()
                return
        yield None

    def _delivers(self, proxy: Proxy) -> bool:
        before = proxy.data_frames
        return self._trial.within(_AIM_SECONDS, lambda: proxy.data_frames > before)

    # --- The dispatcher and the readers

    def restart_dispatcher(self, rng: random.Random) -> str | None:
        service, seconds = self._service, rng.choice(_PAUSES)
        with self._dispatcher:
            service.kill_dispatcher()
            self._trial.sleep(seconds)
            service.start_dispatcher()
            before = service.proxy.data_frames
            self._trial.expect("a heartbeat", lambda: service.proxy.data_frames > before)
        return f"after {seconds} s"

    def restart_readers(self, rng: random.Random) -> str | None:
        job = rng.choice(list(self._resumed))
        with self._resumed[job]:
            self._trial.expect(f"the {job.name} to save a checkpoint", lambda: job.has_new_checkpoint)
            before = len(job.ranks)
            after = rng.choice([size for size in WORLD_SIZES if size != before])
            self._trial.expect(f"the {job.name} to resume", job.restart(after).done)
        return f"the {job.name}, from {before} ranks to {after}"


def _has_readers(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.net_connections("tcp"))
    return False


class Kind(NamedTuple):
    name: str
    strike: Callable[[Saboteur, random.Random], str | None]
    share: int
    """Of a thousand faults. Those that start a process are dear, and so rare."""
    workers: int = 0
    """The change in their number."""


ADD = Kind("worker added", Saboteur.add_worker, 50, +1)
RESTART_DISPATCHER = Kind("dispatcher restarted", Saboteur.restart_dispatcher, 15)
KINDS = (
    Kind("connection cut", Saboteur.cut, 300),
    Kind("connection stalled", Saboteur.stall, 200),
    Kind("connection black-holed", Saboteur.black_hole, 120),
    Kind("greeting black-holed", Saboteur.black_hole_greeting, 45),
    Kind("dispatcher's connection harmed", Saboteur.harm_control, 70),
    Kind("worker frozen", Saboteur.freeze, 80),
    Kind("worker killed", Saboteur.kill_worker, 30, -1),
    Kind("worker drained", Saboteur.drain_worker, 20, -1),
    ADD,
    Kind("worker's process killed", Saboteur.kill_process, 30),
    RESTART_DISPATCHER,
    Kind("readers restarted", Saboteur.restart_readers, 40),
)
