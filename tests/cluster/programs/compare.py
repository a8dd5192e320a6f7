"""Reads whole epochs from the service until stdin closes, and checks each against the in-process run."""

import select
import sys
import time

import pipelines

import feedline as fl


def as_bytes(batch):
    return {field: values.tobytes() for field, values in batch.items()}


def more_epochs():
    while not select.select([sys.stdin], [], [], 0)[0]:
        yield
    yield  # one more, begun after whatever the test did before it closed stdin


WHOLE = {"seed": 7, "rank": 0, "world_size": 1}

with fl.Loader("train", timeout=90, **WHOLE) as remote, fl.Loader(pipelines.train(), **WHOLE) as local:
    for _ in more_epochs():
        ids = []
        for theirs, ours in zip(remote, local, strict=True):
            assert as_bytes(theirs) == as_bytes(ours), f"epoch {remote.epoch} differs"
            ids += theirs["id"].tolist()
            time.sleep(0.02)  # leaves the node's cores to the pods that start meanwhile
        assert sorted(ids) == list(range(2048))
        print(f"epoch {remote.epoch} is identical", flush=True)
