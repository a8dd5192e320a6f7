"""How long a lost worker keeps a trainer waiting, on an indexed source."""

import itertools
import os
import random
import signal
import time
from collections.abc import Iterator
from typing import Literal

import feedline as fl
from benchmarks import harness
from benchmarks.soak.checker import Violation
from benchmarks.soak.pipelines import ENTRYPOINTS

Transport = Literal["tcp", "auto"]

TRANSPORTS: dict[Transport, str] = {"tcp": "TCP", "auto": "shared memory"}
FAULTS = (("Killed", signal.SIGKILL, 0.5), ("Frozen", signal.SIGSTOP, 5.0))

_STEP_SECONDS = 0.01
_STEPS_AFTER = 100
_ROUNDS = 5
# Past the reader's patience with a step, its check of a silent connection, and the dispatcher's expiry.
_SLOW_SECONDS = 8.0
_TIMEOUT = 60


def _require_count(numbers: list[int], size: int) -> None:
    if numbers != list(range(size)):
        raise Violation(f"changed: the numbers up to {size} arrived as {numbers}")


def longest_wait(service: fl.LocalService, number: int, transport: Transport, rng: random.Random) -> float:
    """In one `next()`. The trainer is faster than the workers, so no prefetched step can hide the delay."""
    service.scale(2)
    victim, params = rng.choice(service.worker_pids), {"size": 1 << 30, "seconds": _STEP_SECONDS}
    options = {"service": service.address, "params": params, "transport": transport, "timeout": _TIMEOUT}
    with fl.Loader("timed", **options) as loader:
        steps = iter(loader)
        numbers = [next(steps)]
        while loader.stats()["workers"] < 2:
            numbers.append(next(steps))
        numbers += itertools.islice(steps, rng.randrange(50, 100))
        os.killpg(victim, number)
        times = [time.perf_counter()]
        for step in itertools.islice(steps, _STEPS_AFTER):
            times.append(time.perf_counter())
            numbers.append(step)
    if number != signal.SIGKILL:
        os.killpg(victim, signal.SIGCONT)
    _require_count(numbers, len(numbers))
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def slow_step(service: fl.LocalService, hold_gil: bool) -> float:
    params = {"size": 1, "seconds": _SLOW_SECONDS, "hold_gil": hold_gil}
    began = time.perf_counter()
    with fl.Loader(
        "timed", service=service.address, params=params, transport="tcp", timeout=_TIMEOUT
    ) as loader:
        _require_count(list(loader), 1)
        return time.perf_counter() - began


def rows(seed: int) -> Iterator[list[str]]:
    rng, missed = random.Random(seed), False
    with fl.LocalService(ENTRYPOINTS, workers=2) as service:
        for (name, number, target), transport in itertools.product(FAULTS, TRANSPORTS):
            waits = [longest_wait(service, number, transport, rng) for _ in range(_ROUNDS)]
            missed |= max(waits) >= target
            verdict = harness.verdict(max(waits) < target, f"under {target} s")
            yield [f"{name}, over {TRANSPORTS[transport]}", harness.spread(waits), verdict]
    for hold_gil in (False, True):
        with fl.LocalService(ENTRYPOINTS, workers=2) as service:
            name = f"In a step of {_SLOW_SECONDS:g} s{' that holds the GIL' * hold_gil}"
            yield [name, f"{slow_step(service, hold_gil):.2f}", "completes: met"]
    if missed:
        raise Violation("a lost worker delayed the trainer past its target")


def print_report(seed: int) -> None:
    harness.print_table("One of two workers is lost", ["Worker", "Longest wait, s", "Target"], rows(seed))
