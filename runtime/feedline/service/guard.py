"""`guard PARENT_PID COMMAND...` runs a command, and sees to it that nothing it started is left behind.

The guard must lead a process group. SIGINT to that group is the command's own affair. After SIGTERM, or the
parent's death, the command has a few seconds to end.
"""

import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from feedline.service.lifetime import adopt_orphans, kill_group

GRACE_SECONDS = 5.0

_POLL_SECONDS = 0.05


def main(parent: int, command: list[str]) -> int:
    deadline = math.inf

    def begin_grace(*_: object) -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)

    # A handler, unlike SIG_IGN, is not inherited.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, begin_grace)
    adopt_orphans()
    try:
        process = subprocess.Popen(command)
    except OSError as error:
        print(f"feedline: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while process.poll() is None and time.monotonic() < deadline:
        if os.getppid() != parent and deadline == math.inf:
            kill_group(os.getpid(), signal.SIGTERM)
        time.sleep(_POLL_SECONDS)
    process.kill()
    code = process.wait()
    _kill_descendants()
    return code if code >= 0 else 128 - code


def _kill_descendants() -> None:
    """A generation at a time, since each one's orphans become ours. torchrun's leave the process group."""
    while children := [int(entry.name) for entry in Path("/proc").glob("[0-9]*") if _is_child(entry)]:
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _is_child(entry: Path) -> bool:
    with suppress(OSError):
        return int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid()
    return False


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
