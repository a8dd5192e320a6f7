"""The program that holds pods back, as real processes on loopback."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from feedline.tpu import program_source


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-I", "-c", program_source("muster"), *arguments]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process

        yield start


def test_a_pod_waits_for_its_data_service(start):
    with socket.socket() as service:
        service.bind(("127.0.0.1", 0))
        pod = start(f"--service=127.0.0.1:{service.getsockname()[1]}")
        assert pod.stdout.readline().startswith("waiting for the data service")
        service.listen()
        assert pod.wait(60) == 0


def test_nobody_starts_until_the_whole_gang_is_there(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = ("--pods=3", "--gang=ours", f"--leader=127.0.0.1:{port}", "--interface=127.0.0.1")
    early = start(*common, "--name=early")
    assert early.stdout.readline().startswith(f"waiting for 127.0.0.1:{port}")
    leader = start(*common, "--name=127.0.0.1")
    assert leader.stdout.readline() == "2 of 3 pods are here\n"

    stranger = start(*common, "--name=stranger", "--gang=theirs")
    assert "it hung up" in stranger.stdout.readline()
    start(*common, "--name=early")  # as after a broken connection
    assert leader.stdout.readline() == "2 of 3 pods are here\n"
    assert leader.poll() is None

    late = start(*common, "--name=late")
    assert (late.wait(60), leader.wait(60)) == (0, 0)
    stranger.terminate()
    assert stranger.wait(60) == 143
