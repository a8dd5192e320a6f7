"""`feedline local` runs the same programs as the cluster's rehearsals."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parents[1] / "cluster/programs"
SUM_OF_IDS = sum(range(2048))
# Both frameworks listen on every interface, so they get a network with nothing but loopback.
OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "offline"]


def local(*arguments):
    if not shutil.which("unshare") or subprocess.run([*OFFLINE, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace with unshare and ip")
    command = [sys.executable, "-m", "feedline", "local", "--pipeline=train=pipelines:train", "--workers=1"]
    result = subprocess.run(
        [*OFFLINE, *command, "--hosts=2", *arguments],
        cwd=PROGRAMS,
        env=os.environ | {"RANK": "7", "WORLD_SIZE": "8"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_torchrun_needs_no_flags():
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    output = local("--framework=pytorch", "--", *torchrun, "pytorch_rehearsal.py")
    shares = dict(re.findall(rf"rank (\d) of 2: (\d+) of {SUM_OF_IDS}", output))
    assert int(shares["0"]) + int(shares["1"]) == SUM_OF_IDS


def test_tensorflow_gets_a_server_for_each_host():
    output = local(
        "--framework=tensorflow", "--job-name=learner", "--", sys.executable, "tensorflow_rehearsal.py"
    )
    result = json.loads(output.splitlines()[-1])
    assert list(result["hostnames"]) == [f"/job:learner/task:{host}/device:CPU:0" for host in range(2)]
    assert result["totals"] == [SUM_OF_IDS, SUM_OF_IDS]
