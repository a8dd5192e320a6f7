"""Memory that is reused, because fresh pages cost more than the copy into them."""

import math
import threading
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
_MOST_TRACKED = 128


def size_class(size: int) -> int:
    """`size` rounded up by less than a quarter, so that steps of varying size can share buffers."""
    step = 1 << max(12, size.bit_length() - 3)
    return -(-size // step) * step


class Loan:
    """Tells when an array over some memory, and every view of it, is gone.

    It is asked, and runs no callback, which could fire anywhere in the trainer and swallow its Ctrl-C.
    """

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self._array: Callable[[], Bytes | None] = lambda: None

    def lend(self, size: int) -> Bytes:
        # Views keep this array alive, and not just the memory, because its own base is not an array.
        array = np.frombuffer(self.memory, np.uint8, size)
        self._array = weakref.ref(array)
        return array

    @property
    def returned(self) -> bool:
        return self._array() is None


class BufferPool:
    """Safe to share between threads."""

    def __init__(self, spare: int) -> None:
        self._spare = spare
        self._lock = threading.Lock()
        # Oldest first. A buffer that falls off the end belongs to whoever holds it.
        self._loans: deque[Loan] = deque(maxlen=_MOST_TRACKED)

    def acquire(self, size: int) -> Bytes:
        if size < _SMALLEST_POOLED:
            return _aligned(size)
        with self._lock:
            # Newest first: it is the likeliest to be in the cache.
            free = [loan for loan in reversed(self._loans) if loan.returned]
            reused = next((loan for loan in free if size <= len(loan.memory) <= 2 * size), None)
            for loan in {*free[self._spare :], *([reused] if reused else [])}:
                self._loans.remove(loan)
            loan = reused or Loan(_aligned(size_class(size)).data)
            self._loans.append(loan)
            return loan.lend(size)

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Like `np.empty`."""
        return np.ndarray(shape, dtype, self.acquire(math.prod(shape) * dtype.itemsize))

    def clear(self) -> None:
        with self._lock:
            self._loans.clear()


def _aligned(size: int) -> Bytes:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]
