"""Runs train.py on two hosts under `feedline local`, and kills a data worker on the way."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

FEEDLINE = [sys.executable, "-m", "feedline"]
LOCAL = ["local", "--pipeline", "train=pipelines:train", "--workers", "2", "--hosts", "2"]
TRAINER = ["train.py", "--step-seconds", "0.02"]
KILL_AFTER = "epoch 5/"


def kill_a_worker(service: str) -> None:
    status = json.loads(subprocess.check_output([*FEEDLINE, "status", service, "--json"]))
    worker = status["workers"][0]
    os.kill(worker["pid"], signal.SIGKILL)
    print(f">>> killed worker {worker['id']} with SIGKILL", flush=True)


def main() -> int:
    print("$ feedline", *LOCAL, "-- python", *TRAINER, flush=True)
    with subprocess.Popen(
        [*FEEDLINE, *LOCAL, "--", sys.executable, *TRAINER],
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        assert job.stdout is not None
        service = ""
        for line in job.stdout:
            if line.strip() and "[Gloo]" not in line:  # JAX's CPU collectives announce every connection
                print(line, end="", flush=True)
            if announced := re.search(r"feedline status (\S+:\d+)", line):
                service = announced[1]
            if line.startswith(KILL_AFTER):
                kill_a_worker(service)
    return job.returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
