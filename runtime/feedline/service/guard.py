"""`guard PARENT_PID COMMAND...` runs a command, and kills it with all that it started if the parent dies.

The guard must lead a process group of its own.
"""

import signal
import subprocess
import sys

from feedline.service.lifetime import kill_own_group_with_parent


def main(parent: int, command: list[str]) -> int:
    # Signals go to the whole group, for the command to answer. A handler, unlike SIG_IGN, is not inherited.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    kill_own_group_with_parent(parent)
    try:
        code = subprocess.call(command)
    except OSError as error:
        print(f"feedline: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
