"""One rank of a job, as a process. It takes a word a line on stdin, and answers each with a line of JSON."""

import faulthandler
import json
import os
import signal
import sys
import threading

import feedline as fl
from benchmarks.soak.checker import readings
from feedline.service.lifetime import exit_with_parent


def _die_with_thread(failure: threading.ExceptHookArgs) -> None:
    """A reader might go on without that thread, and the bug would pass."""
    threading.__excepthook__(failure)
    os._exit(1)


def main() -> None:
    exit_with_parent(os.getppid())
    threading.excepthook = _die_with_thread
    faulthandler.register(signal.SIGUSR1)
    setup = json.loads(sys.stdin.readline())
    with fl.Loader(**setup["options"]) as loader:
        if setup["state"]:
            loader.load_state_dict(setup["state"])
        steps = readings(loader)
        answers = {"step": lambda: next(steps), "state": loader.state_dict, "stats": loader.stats}
        for line in sys.stdin:
            print(json.dumps(answers[line.strip()]()), flush=True)


if __name__ == "__main__":
    main()
