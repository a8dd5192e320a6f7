"""Shared memory between a worker's process and a reader on one host.

A slot is a `memfd`: it has no name, needs no /dev/shm, and vanishes with its last user. It belongs to one
connection. The worker fills it, and does not touch it again until the reader says that no view of it is left.
"""

import fcntl
import mmap
import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from feedline.errors import ProtocolError
from feedline.wire.buffers import Bytes, Loan, size_class
from feedline.wire.frames import FROM_WORKER, MAX_SLOTS

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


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
        self.retire([slot.id])

    def retire(self, slot_ids: Sequence[int]) -> None:
        """Free the ids, and never write to their memory again."""
        for slot_id in slot_ids:
            self._memory.pop(slot_id, None)
        self.release(slot_ids)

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


def _is_sealed(fd: int) -> bool:
    try:
        return bool(fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK)
    except OSError:  # it is no memfd
        return False


class SlotReader:
    """The reader's end. Views outlive the connection, and the worker too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loans: dict[int, Loan] = {}
        self._forks_when_lent: dict[int, int] = {}

    def adopt(self, slot_id: int, fd: int) -> None:
        if slot_id >= MAX_SLOTS or not _is_sealed(fd):
            raise ProtocolError(f"slot {slot_id} is out of range or not sealed")
        if not 0 < (size := os.fstat(fd).st_size) <= size_class(FROM_WORKER.payload):
            raise ProtocolError(f"a slot of {size} bytes is empty or past the limit of {FROM_WORKER.payload}")
        with self._lock:
            if slot_id in self._forks_when_lent:
                raise ProtocolError(f"slot {slot_id} is in use")
            self._loans[slot_id] = Loan(mmap.mmap(fd, 0))

    def view(self, slot_id: int, size: int) -> Bytes:
        with self._lock:
            loan = self._loans.get(slot_id)
            if loan is None or size > len(loan.memory) or slot_id in self._forks_when_lent:
                raise ProtocolError(f"slot {slot_id} is unknown, in use, or smaller than {size} bytes")
            self._forks_when_lent[slot_id] = _forks
            return loan.lend(size)

    def take_returned(self) -> tuple[list[int], list[int]]:
        """The slots with no view left: those to use again, and those that a fork of ours may still see."""
        released, retired = list[int](), list[int]()
        with self._lock:
            for slot_id in [each for each in self._forks_when_lent if self._loans[each].returned]:
                if self._forks_when_lent.pop(slot_id) == _forks:
                    released.append(slot_id)
                else:
                    retired.append(slot_id)
                    del self._loans[slot_id]
        return released, retired
