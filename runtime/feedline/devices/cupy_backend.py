"""NVIDIA GPUs, through CuPy."""

import importlib
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import numpy as np

from feedline.devices.device import Array, Copied, Device, native
from feedline.devices.names import DeviceName
from feedline.errors import DeviceError

# An upload goes through pinned buffers a piece at a time, so that filling one overlaps sending another.
PIECE_BYTES = 4 << 20
PINNED_BUFFERS = 8
# One core's memcpy is slower than the bus.
_STAGING_THREADS = 4

_NO_DRIVER = (34, 35)  # cudaErrorStubLibrary, cudaErrorInsufficientDriver
_NO_DEVICE = 100


def load_cupy() -> Any:
    """CuPy, with at least one GPU behind it, or an error that says what is missing."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        if error.name == "cupy":
            raise DeviceError(
                "CuPy is not installed: use the worker-gpu image, or install Feedline's cuda extra"
            ) from None
        raise DeviceError(f"CuPy is installed but does not load: {error}") from None
    try:
        if cupy.cuda.runtime.getDeviceCount():
            return cupy
        status, detail = _NO_DEVICE, "the count is 0"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        status, detail = error.status, str(error)
    if status in _NO_DRIVER:
        problem = "the NVIDIA driver is missing or too old, as it is in a pod that asked for no GPU"
    else:
        problem = "there is no GPU" if status == _NO_DEVICE else "CUDA does not start"
    raise DeviceError(f"{problem} ({detail})")


class CupyDevice(Device):
    """Copies run on a side stream, so that they overlap the caller's kernels."""

    def __init__(self, cupy: Any, index: int) -> None:
        super().__init__("CuPy", DeviceName("GPU", index))
        if index >= (count := cupy.cuda.runtime.getDeviceCount()):
            raise DeviceError(f"there is no GPU cuda:{index}: this process sees {count}")
        self._cupy = cupy
        self._index = index
        with self._current():
            self._side = cupy.cuda.Stream(non_blocking=True)
        self._copying = threading.Lock()  # so that the side stream's events time one copy
        # Each with the event that ends its last copy. The one that has waited longest comes first.
        self._pinned: deque[tuple[Array, Any]] = deque()
        self._unmade_buffers = threading.Semaphore(PINNED_BUFFERS)
        self._stagers = ThreadPoolExecutor(_STAGING_THREADS, "feedline-stage")
        self._generator: Any = None

    def current_stream(self) -> Any:
        return self._cupy.cuda.get_current_stream(self._index)

    def upload(self, array: Array, stream: Any) -> Copied:
        array = native(array)
        source = array.reshape(-1).view(np.uint8)
        with self._current():
            # From the pool of the stream that will use it, since CuPy reuses freed memory within a stream.
            with stream:
                tensor = self._cupy.empty(array.shape, array.dtype)
            with self._on_side_stream(stream) as timing:
                starts = range(0, len(source), PIECE_BYTES)
                pieces = [(tensor.data.ptr + start, source[start : start + PIECE_BYTES]) for start in starts]
                if len(pieces) == 1:
                    self._send(*pieces[0])
                else:
                    # All must end before an error is raised, or one could write to a tensor that was freed.
                    for sent in wait([self._stagers.submit(self._send, *piece) for piece in pieces]).done:
                        sent.result()
        return Copied(tensor, timing[0])

    def download(self, tensor: Any, stream: Any) -> Copied:
        cuda = self._cupy.cuda
        if not tensor.nbytes:
            return Copied(np.empty(tensor.shape, tensor.dtype))
        with self._current():
            with stream:
                packed = self._cupy.ascontiguousarray(tensor)
            pinned = self._pinned_bytes(tensor.nbytes)
            with self._on_side_stream(stream) as timing:
                kind = cuda.runtime.memcpyDeviceToHost
                cuda.runtime.memcpyAsync(
                    pinned.ctypes.data, packed.data.ptr, tensor.nbytes, kind, self._side.ptr
                )
        return Copied(pinned.view(tensor.dtype).reshape(tensor.shape), timing[0])

    @contextmanager
    def running(self, seed: int | None, timed: bool) -> Iterator[list[int]]:
        """For a stage: this GPU is current, and with a `seed`, `cupy.random` is repeatable.

        With `timed`, it waits for the stage's kernels, and the list then holds their nanoseconds.
        """
        timing: list[int] = []
        with self._current(), self._seeded(seed):
            began = self._mark(self.current_stream()) if timed else None
            yield timing
            if began:
                timing.append(self._since(began, self.current_stream()))

    @contextmanager
    def _current(self) -> Iterator[None]:
        try:
            with self._cupy.cuda.Device(self._index):
                yield
        except self._cupy.cuda.memory.OutOfMemoryError as error:
            # What the pool keeps for later is of more use to the other processes on this GPU.
            with self._cupy.cuda.Device(self._index):
                self._cupy.get_default_memory_pool().free_all_blocks()
            raise DeviceError(
                f"cuda:{self._index} is out of memory; use smaller batches, or fewer processes for each GPU "
                f"({error})"
            ) from error

    @contextmanager
    def _seeded(self, seed: int | None) -> Iterator[None]:
        if seed is None:
            yield
            return
        random = self._cupy.random
        theirs, self._generator = random.get_random_state(), self._generator or random.RandomState(0)
        self._generator.seed(seed)
        random.set_random_state(self._generator)
        try:
            yield
        finally:
            random.set_random_state(theirs)

    @contextmanager
    def _on_side_stream(self, after: Any) -> Iterator[list[int]]:
        """What is queued inside runs after the work now on `after`, and is complete when the block ends.

        That work may still be writing the source, or using the memory that the destination was just given.
        """
        timing: list[int] = []
        with self._copying:
            self._side.wait_event(self._mark(after))
            began = self._mark(self._side)
            try:
                yield timing
            finally:
                timing.append(self._since(began, self._side))

    def _send(self, address: int, piece: Array) -> None:
        runtime = self._cupy.cuda.runtime
        with self._current():
            buffer, last_copy = self._take_buffer()
            try:
                if last_copy:
                    last_copy.synchronize()
                buffer[: len(piece)] = piece
                runtime.memcpyAsync(
                    address, buffer.ctypes.data, len(piece), runtime.memcpyHostToDevice, self._side.ptr
                )
                last_copy = self._mark(self._side)
            finally:
                self._pinned.append((buffer, last_copy))

    def _take_buffer(self) -> tuple[Array, Any]:
        # There are more buffers than threads, so once all are made, one is always here.
        if not self._unmade_buffers.acquire(blocking=False):
            return self._pinned.popleft()
        try:
            return self._pinned_bytes(PIECE_BYTES), None
        except BaseException:
            self._unmade_buffers.release()
            raise

    def _pinned_bytes(self, size: int) -> Array:
        """From CuPy's pool, which takes it back when its last view is gone."""
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(size), np.uint8, size)

    def _mark(self, stream: Any) -> Any:
        # A blocking event sleeps while it waits. The default would spin on a core.
        return stream.record(self._cupy.cuda.Event(block=True))

    def _since(self, began: Any, stream: Any) -> int:
        ended = self._mark(stream)
        ended.synchronize()
        return int(1e6 * self._cupy.cuda.get_elapsed_time(began, ended))
