"""Memory that is reused, because fresh pages cost more than the copy into them."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

ALIGNMENT = 64
"""Arrays start on a cache line, which also lets JAX and PyTorch adopt them without a copy."""

_SMALLEST_POOLED = 128 << 10


def size_class(size: int) -> int:
    """`size` rounded up by less than a quarter, so that steps of varying size can share buffers."""
    step = 1 << max(12, size.bit_length() - 3)
    return -(-size // step) * step


def lend(memory: Any, size: int, on_return: Callable[[], object]) -> Bytes:
    """An array over `memory` that calls `on_return` when it and every view of it are gone.

    That can happen on any thread, in the middle of anything, so `on_return` must take no lock.
    """
    # Views keep this array alive, and not just the memory, because its own base is not an array.
    array = np.frombuffer(memory, np.uint8, size)
    weakref.finalize(array, on_return).atexit = False
    return array


class BufferPool:
    """Safe to share between threads."""

    def __init__(self, spare: int) -> None:
        self._free: deque[memoryview] = deque(maxlen=spare)

    def acquire(self, size: int) -> Bytes:
        if size < _SMALLEST_POOLED:
            return _aligned(size)
        memory = self._reuse(size) or _aligned(size_class(size)).data
        free = self._free
        return lend(memory, size, lambda: free.append(memory))

    def _reuse(self, size: int) -> memoryview | None:
        # Newest first: it is the likeliest to be in the cache.
        for _ in range(len(self._free)):
            try:
                memory = self._free.pop()
            except IndexError:
                break
            if size <= len(memory) <= 2 * size:
                return memory
            self._free.appendleft(memory)
        return None


def _aligned(size: int) -> Bytes:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]
