"""Ties a process to the one that started it, so that a killed parent leaves nothing behind."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.1


def _on_parent_exit(parent: int, action: Callable[[], object]) -> None:
    # Polled, because a pipe would be held open by any fork of the parent.
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        action()

    threading.Thread(target=watch, name="feedline-parent", daemon=True).start()


def exit_with_parent(parent: int) -> None:
    _on_parent_exit(parent, lambda: os._exit(1))


def kill_own_group_with_parent(parent: int) -> None:
    """For the leader of a process group."""
    _on_parent_exit(parent, lambda: kill_group(os.getpid()))


def die_with_parent_thread() -> None:
    """Have the kernel end this process, even while native code holds the GIL.

    It fires when the *thread* that started us ends, so it suits only children of a main thread.
    """
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def kill_group(leader: int, number: int = signal.SIGKILL) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in signal.Signals.__members__.values() else f"signal {-code}"
    return f"was killed by {name}"
