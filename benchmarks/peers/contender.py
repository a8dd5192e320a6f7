"""One loader in a process of its own, so that no other's imports and threads slow it.

A loader's module has those of these functions that it can do. The generators clean up when they are closed.

    running(workers)                    A context for what outlives a job: servers, a runtime.
    ready(row_bytes, rows, network)     Ready arrays from one producer, for ever.
    photos, fashion_records, fashion_batches, tokens
                                        (root, workers, epochs): the batches of a whole job.
    checkpoint(root, workers, steps)    The state of `photos` after some steps.
    resume(root, workers, state)        Its batches from there.
"""

import importlib
import multiprocessing
import time
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from benchmarks import harness

T = TypeVar("T")

Batches = Generator[Any, None, None]

_running = ExitStack()


class Timing(NamedTuple):
    first_batch_seconds: float
    rows_per_second: float
    """From the first batch to the last."""
    rows: int


class Contender:
    def __init__(self, module: str) -> None:
        self._module = f"{__package__}.{module}"
        self._process: ProcessPoolExecutor | None = None

    def start(self, workers: int) -> float:
        """In a new process. Returns the seconds that it took, imports included."""
        self.close()
        began = time.perf_counter()
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.run(_start, workers)
        return time.perf_counter() - began

    def run(self, measure: Callable[..., T], *arguments: Any) -> T:
        """`measure` is one of the functions below."""
        assert self._process is not None
        return self._process.submit(_call, self._module, measure, *arguments).result()

    def close(self) -> None:
        if self._process:
            with self._process:
                self.run(_stop)
        self._process = None


def _call(module: str, measure: Callable[..., T], *arguments: Any) -> T:
    return measure(importlib.import_module(module), *arguments)


def _start(loader: ModuleType, workers: int) -> None:
    if hasattr(loader, "running"):
        _running.enter_context(loader.running(workers))


def _stop(loader: ModuleType) -> None:
    _running.close()


def step_rate(loader: ModuleType, row_bytes: int, rows: int, network: bool, seconds: float) -> float:
    with closing(loader.ready(row_bytes, rows, network)) as steps:
        if (size := next(steps).nbytes) != row_bytes * rows:
            raise RuntimeError(f"{loader.__name__} gave a step of {size} bytes")
        return harness.rate(steps, seconds)


def time_job(loader: ModuleType, root: str, workers: int, job: str, epochs: int) -> Timing:
    began = time.perf_counter()
    with closing(getattr(loader, job)(root, workers, epochs)) as batches:
        first_rows = rows = _consume(next(batches))
        first = last = time.perf_counter()
        for batch in batches:
            rows += _consume(batch)
            last = time.perf_counter()
    return Timing(first - began, (rows - first_rows) / (last - first), rows)


def time_first_batch(loader: ModuleType, root: str, workers: int) -> float:
    return _until_first(loader.photos(root, workers, 1))


def checkpoint(loader: ModuleType, root: str, workers: int, steps: int) -> Any:
    return loader.checkpoint(root, workers, steps)


def time_resume(loader: ModuleType, root: str, workers: int, state: Any) -> float:
    return _until_first(loader.resume(root, workers, state))


def _until_first(batches: Batches) -> float:
    began = time.perf_counter()
    with closing(batches):
        _consume(next(batches))
        return time.perf_counter() - began


def _consume(batch: dict[str, Any] | int) -> int:
    """Returns its rows. A bare loop delivers nothing but their number."""
    if isinstance(batch, int):
        return batch
    for field in batch.values():
        harness.touch(np.asarray(field).view(np.uint8))
    return len(field)
