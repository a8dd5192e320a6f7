"""Shared memory between a worker's process and a reader on one host.

A slot is a `memfd`: it has no name, needs no /dev/shm, and vanishes with its last user. It belongs to one
connection. The worker fills it, and does not touch it again until the reader says that no view of it is left.
"""

import fcntl
import mmap
import os
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from feedline.errors import ProtocolError
from feedline.wire.buffers import Bytes, lend, size_class

MAX_SLOTS = 8


@dataclass(frozen=True)
class Slot:
    id: int
    memory: Bytes
    # Set when the reader has not seen this memory yet. Whoever sends it closes it.
    fd: int | None


class SlotWriter:
    """The worker's end."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._memory: dict[int, Bytes] = {}
        self._free = list(reversed(range(MAX_SLOTS)))

    def acquire(self, size: int) -> Slot | None:
        """None if the reader holds every slot or the system has no more. The step is then copied."""
        with self._lock:
            if not self._free:
                return None
            slot_id = self._free.pop()
        memory = self._memory.get(slot_id)
        if memory is not None and len(memory) >= size:
            return Slot(slot_id, memory, None)
        try:
            fd, memory = _create(size_class(size))
        except OSError:
            self.release([slot_id])
            return None
        self._memory[slot_id] = memory
        return Slot(slot_id, memory, fd)

    def discard(self, slot: Slot) -> None:
        """Take back a slot that was acquired and never sent."""
        if slot.fd is not None:
            os.close(slot.fd)
            del self._memory[slot.id]
        self.release([slot.id])

    def release(self, slot_ids: Iterable[int]) -> None:
        with self._lock:
            for slot_id in slot_ids:
                if slot_id >= MAX_SLOTS or slot_id in self._free:
                    raise ProtocolError(f"the reader released slot {slot_id}, which it does not hold")
                self._free.append(slot_id)


def _create(size: int) -> tuple[int, Bytes]:
    fd = os.memfd_create("feedline-slot", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        # If either side could shrink the file, the other would die of SIGBUS.
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        return fd, np.frombuffer(mmap.mmap(fd, size), np.uint8)
    except OSError:
        os.close(fd)
        raise


class SlotReader:
    """The reader's end. Views outlive the connection, and the worker too."""

    def __init__(self) -> None:
        self._memory: dict[int, mmap.mmap] = {}
        self._released: deque[int] = deque()

    def adopt(self, slot_id: int, fd: int) -> None:
        if slot_id >= MAX_SLOTS or not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise ProtocolError(f"slot {slot_id} is out of range or not sealed")
        self._memory[slot_id] = mmap.mmap(fd, 0)

    def view(self, slot_id: int, size: int) -> Bytes:
        memory = self._memory.get(slot_id)
        if memory is None or size > len(memory):
            raise ProtocolError(f"slot {slot_id} is unknown, or smaller than {size} bytes")
        released = self._released
        return lend(memory, size, lambda: released.append(slot_id))

    def take_released(self) -> list[int]:
        return [self._released.popleft() for _ in range(len(self._released))]
