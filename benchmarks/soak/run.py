"""One soak, from the first process to the verdict."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.soak.checker import Violation
from benchmarks.soak.deck import SPARE_WORKERS, deal
from benchmarks.soak.faults import Kind, Saboteur
from benchmarks.soak.growth import DISPATCHER_SLACK, SLACK, Usage, excess
from benchmarks.soak.job import Job, JobSpec
from benchmarks.soak.pipelines import ENTRYPOINTS
from benchmarks.soak.service import Service
from benchmarks.soak.trial import Trial

JOBS = (
    JobSpec("indexed", repeat=False, resumed=False),
    JobSpec("stream", repeat=True, resumed=False),
    JobSpec("indexed", repeat=True, resumed=True),
    JobSpec("stream", repeat=False, resumed=True),
)

_RANKS = 2
_STEADY_PROCESSES = 2
_FAULT_SECONDS = 0.45
_FAULTS_AT_ONCE = 12
# More than a reader can have fetched ahead.
_STEPS_OF_PROOF = 40
_STEPS_TO_SETTLE = 10
# A server should find out by itself within this time that a client has vanished.
_VANISHING_SECONDS = 60.0


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    faults: int = 1000
    seconds: float = 900.0
    """No fault begins after this."""
    patience: float = 60.0


class Soak:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.trial = Trial(settings.seed, settings.patience)
        self._acts = deal(settings.faults, self.trial.rng("deck"))
        self.service = Service(ENTRYPOINTS)
        self.jobs = [Job(spec, self.service.address, self.trial) for spec in JOBS]
        self.delivered: Counter[str] = Counter()
        self.missed = 0
        """Attempts that found nothing at work to hit. They were made again."""
        self.holes_left_open = 0
        self.before: dict[str, Usage] = {}
        self.after: dict[str, Usage] = {}
        self._saboteur = Saboteur(self.service, self.jobs, self.trial)
        self._room = threading.Semaphore(_FAULTS_AT_ONCE)
        self._tally = threading.Lock()
        self._threads = ThreadPoolExecutor(_FAULTS_AT_ONCE)
        self._dealt = 0

    def run(self) -> None:
        """What went wrong is in `trial.violations`."""
        try:
            with self.trial.reporting("the run"):
                self._start()
                self._play(self._acts[0], self.settings.seconds * 0.4)
                self._calm(mend_younger_than=float("inf"))
                self.before = self.measure()
                self._resize_resumed_jobs(_RANKS)
                self._play(self._acts[1], self.settings.seconds)
                self._calm(mend_younger_than=_VANISHING_SECONDS)
                self.require_no_growth()
        finally:
            self._stop()

    def _start(self) -> None:
        self.service.start_dispatcher()
        self.service.add_worker(_STEADY_PROCESSES)
        for _ in range(SPARE_WORKERS):
            self.service.add_worker()
        for worker in self.service.workers:
            worker.server.wait_until_ready()
        for job in self.jobs:
            job.restart(_RANKS)
            job.start()
        self._await_workers()
        self._await_steps(self.jobs, 1)

    def _stop(self) -> None:
        self.trial.end()
        self._threads.shutdown()
        for job in self.jobs:
            job.stop()
        self.service.close()

    # --- Faults

    def _play(self, act: list[Kind], until: float) -> None:
        strikes = []
        for kind in act:
            self.trial.expect("room for another fault", lambda: self._room.acquire(blocking=False))
            if self.trial.elapsed > until:
                self._room.release()
                break
            self._dealt += 1
            strikes.append(self._threads.submit(self._deliver, kind, self._dealt, until))
            self.trial.sleep(_FAULT_SECONDS)
        self.trial.within(float("inf"), lambda: all(strike.done() for strike in strikes))

    def _deliver(self, kind: Kind, number: int, until: float) -> None:
        trial, rng = self.trial, self.trial.rng(number)
        with trial.reporting(f"fault {number}, {kind.name}"):
            while trial.elapsed <= until:
                self._await_reading()
                trial.note(f"{number:4} {kind.name} ...")
                outcome = kind.strike(self._saboteur, rng)
                trial.note(f"{number:4} {kind.name}: {outcome or 'missed'}")
                with self._tally:
                    if outcome:
                        self.delivered[kind.name] += 1
                        break
                    self.missed += 1
                trial.sleep(_FAULT_SECONDS)
        self._room.release()

    def _await_reading(self) -> None:
        before = self.steps
        self.trial.expect("any job to read a step", lambda: self.steps > before)

    @property
    def steps(self) -> int:
        return sum(job.checker.steps for job in self.jobs)

    # --- Growth

    def _calm(self, mend_younger_than: float) -> None:
        """Brings about the same state each time: as many workers, and only the steady jobs."""
        workers = self.service.workers
        while len(workers) > 1 + SPARE_WORKERS:
            self.service.remove(workers[-1])
        while len(workers) < 1 + SPARE_WORKERS:
            self.service.add_worker()
        self._await_workers()
        self._await_steps(self.jobs, _STEPS_OF_PROOF)
        self._resize_resumed_jobs(0)
        proxies = (self.service.proxy, workers[0].proxy)
        self.holes_left_open = sum(proxy.mend_holes(mend_younger_than) for proxy in proxies)
        self._await_steps([job for job in self.jobs if job.ranks], _STEPS_TO_SETTLE)
        self.trial.note("calm")

    def _resize_resumed_jobs(self, ranks: int) -> None:
        for restart in [job.restart(ranks) for job in self.jobs if job.spec.resumed]:
            self.trial.expect("a job to resume", restart.done)

    def _await_workers(self) -> None:
        workers = self.service.workers
        self.trial.expect("every worker to deliver", lambda: all(each.proxy.data_frames for each in workers))

    def _await_steps(self, jobs: list[Job], steps: int) -> None:
        """A job reports its own hang."""
        goals = {job: job.checker.steps + steps for job in jobs}
        self.trial.within(float("inf"), lambda: all(job.checker.steps >= goals[job] for job in jobs))

    def long_lived(self) -> dict[str, int]:
        """Process ids."""
        assert self.service.dispatcher
        worker = self.service.workers[0]
        pids = {"dispatcher": self.service.dispatcher.process.pid, "worker's supervisor": worker.pid}
        pids["worker's process"] = worker.processes()[0].pid
        for job in self.jobs:
            if not job.spec.resumed:
                pids |= {
                    f"{job.spec.pipeline} reader, {each.transport}": each.process.pid for each in job.ranks
                }
        return pids

    def measure(self) -> dict[str, Usage]:
        return {f"{name} ({pid})": Usage.of(pid) for name, pid in self.long_lived().items()}

    def require_no_growth(self) -> None:
        """A process may need a moment to let go, but what it has leaked stays."""

        def growth() -> list[str]:
            self.after = self.measure()
            if ended := self.before.keys() - self.after.keys():
                raise Violation(f"error: no fault was aimed at the {ended.pop()}, and yet it ended")
            local = _STEADY_PROCESSES + SPARE_WORKERS
            return [
                f"the {name}: {what}"
                for name, usage in self.after.items()
                for what in excess(
                    self.before[name], usage, DISPATCHER_SLACK if "dispatcher" in name else SLACK, local
                )
            ]

        if not self.trial.within(self.settings.patience, lambda: not growth()) and (found := growth()):
            raise Violation(f"growth: {'; '.join(found)}")
