"""Jobs that share one worker."""

import signal
import threading
from contextlib import ExitStack
from itertools import islice

import pytest

import feedline as fl
from benchmarks.scale.sharing import Job, running
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def address():
    with fl.LocalService({"costly": "benchmarks.scale.sharing:costly"}, workers=1) as service:
        yield service.address


def open_loader(address, seconds, **options):
    return fl.Loader("costly", service=address, params={"seconds": seconds, "size": 8}, timeout=60, **options)


def test_a_job_of_four_ranks_gets_as_many_steps_as_a_job_of_one(address, monkeypatch, background):
    taken, enough = [], threading.Event()

    def train(job, loader):
        for _ in loader:
            taken.append(job)
            if enough.is_set():
                return

    with ExitStack() as stack:
        loaders = []
        for job, ranks in (("wide", 4), ("narrow", 1)):
            monkeypatch.setenv("FEEDLINE_JOB", job)
            for rank in range(ranks):
                loaders.append(
                    (job, stack.enter_context(open_loader(address, 0.05, rank=rank, world_size=ranks)))
                )
                len(loaders[-1][1])  # connects
        trainers = [background(train, *each) for each in loaders]
        wait_for(lambda: len(taken) >= 110, "enough steps")
        enough.set()
        for trainer in trainers:
            trainer.result()
    # With a turn for each connection it would be 20.
    assert 36 <= taken[10:110].count("narrow") <= 64


def test_a_reader_that_is_stopped_with_its_socket_full_holds_up_nobody(address):
    with running(address, [Job(0.05, step_bytes=32 << 20)]) as (stopped,):
        wait_for(lambda: stopped.steps[0] > 3, "several requests to be in flight")
        stopped.signal(signal.SIGSTOP)
        with open_loader(address, 0.02) as loader:
            assert len(list(islice(loader, 20))) == 20
        before = stopped.steps[0]
        stopped.signal(signal.SIGCONT)
        wait_for(lambda: stopped.steps[0] > before + 3, "it to read on")
