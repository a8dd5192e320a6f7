"""Reads a pure source's records on several threads, once that is seen to be mostly waiting."""

import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_THREADS = 32
_WORTHWHILE_WAIT_SECONDS = 0.0003
_CALLS_BETWEEN_TRIALS = 16


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, thread_name_prefix="feedline-read")


os.register_at_fork(after_in_child=_pool.cache_clear)


class Overlap:
    """Threads would only slow a source that computes, so now and then one read is timed on its own."""

    def __init__(self) -> None:
        self._calls = 0
        self._waits = False

    def reads(self, read: Callable[[int], Any], records: Sequence[int]) -> Iterator[Callable[[], Any]]:
        """For each record, a function that gives it. Call each before taking the next."""
        if self._calls % _CALLS_BETWEEN_TRIALS == 0:
            yield functools.partial(self._timed, read, records[0])
            records = records[1:]
        self._calls += 1
        if self._waits and len(records) > 1:
            yield from [_pool().submit(read, record).result for record in records]
        else:
            yield from (functools.partial(read, record) for record in records)

    def _timed(self, read: Callable[[int], Any], record: int) -> Any:
        wall, cpu = time.perf_counter(), time.thread_time()
        value = read(record)
        wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
        self._waits = wall - cpu > max(cpu, _WORTHWHILE_WAIT_SECONDS)
        return value
