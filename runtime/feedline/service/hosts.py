"""Runs a command once for each host of a rehearsed job, on this machine."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from feedline.service.lifetime import describe_exit, kill_group
from feedline.tpu import Gang, host_environment
from feedline.wire.address import LOOPBACK

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# They outrank Feedline's own variables, and would give every host the same rows.
_OUTER_RANKS = ("RANK", "WORLD_SIZE")


def run_hosts(command: Sequence[str], hosts: int, service: str) -> int:
    """Returns the exit status of the first host that fails, having stopped the others, or 0."""
    gang = Gang(
        hosts=(LOOPBACK,) * hosts,
        name="local",
        service=service,
        rehearsal=True,
        coordinator_port=_free_port(),
    )
    inherited = {name: value for name, value in os.environ.items() if name not in _OUTER_RANKS}
    guards: list[subprocess.Popen[bytes]] = []
    try:
        for index in range(hosts):
            guard = subprocess.Popen(
                [sys.executable, "-P", "-m", "feedline.service.guard", str(os.getpid()), *command],
                env=inherited | host_environment(gang, index),
                stdin=subprocess.DEVNULL if index else None,
                start_new_session=True,
            )
            guards.append(guard)
        return _first_failure(guards)
    except KeyboardInterrupt:
        # Trainers may take their time to save. A second Ctrl-C ends this wait.
        _stop(guards, signal.SIGINT)
        raise
    finally:
        _stop(guards, signal.SIGTERM)


def _first_failure(guards: list[subprocess.Popen[bytes]]) -> int:
    while True:
        codes = [guard.poll() for guard in guards]
        for index, code in enumerate(codes):
            if code:
                log.error("host %d %s", index, describe_exit(code))
                return code if code > 0 else 128 - code
        if None not in codes:
            return 0
        time.sleep(_POLL_SECONDS)


def _stop(guards: list[subprocess.Popen[bytes]], number: int) -> None:
    for guard in guards:
        if guard.returncode is None:
            kill_group(guard.pid, number)
    for guard in guards:
        guard.wait()


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])
