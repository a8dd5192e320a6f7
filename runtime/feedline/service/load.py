"""The few figures that size a pool, for the dispatcher's /load page.

The operator reads them from dispatchers of older releases too: add fields, and change none.
"""

import json
import math
from typing import Any

from feedline.service.http import Reply
from feedline.service.registry import is_settled
from feedline.service.status import diagnose, reader_load
from feedline.service.verdict import attainable_processes
from feedline.wire import control_pb2 as control
from feedline.wire.frames import MAX_CONNECTIONS


def load_page(status: control.ServiceStatus) -> Reply:
    return Reply(200, json.dumps(load_document(status)), "application/json")


def load_document(status: control.ServiceStatus) -> dict[str, Any]:
    workers = [entry for entry in status.workers if not entry.worker.draining]
    # Until its first step, a reader waits for things that no number of workers would hasten.
    reading = [
        entry
        for entry in status.readers
        if entry.reader.totals.steps and entry.reader.parallelism and (entry.rates.steps or entry.rates.wait)
    ]
    processes = sum(entry.worker.address.processes for entry in workers)
    reach = sum(_reach(entry.reader) for entry in reading)
    attainable = attainable_processes([reader_load(e.reader, e.rates) for e in reading], processes)
    return {
        "settled": is_settled(status.uptime_seconds, len(status.workers) + len(status.readers)),
        "workers": len(workers),
        "busy_workers": sum(min(1.0, entry.rates.busy / entry.worker.address.processes) for entry in workers),
        "attainable_workers": attainable * len(workers) / processes if attainable else len(workers),
        "usable_workers": math.ceil(reach * len(workers) / processes) if reach and processes else None,
        "bound_by_lanes": bool(reading) and all(e.reader.lanes == _reach(e.reader) for e in reading),
        "readers": _count_readers(status),
        "steps_per_second": sum(entry.rates.steps for entry in reading),
        # Ranks move in step, so all of them wait as long as the worst.
        "waiting": min(1.0, max((entry.rates.wait for entry in reading), default=0.0)),
        "bottleneck": _bottleneck(status),
    }


def _count_readers(status: control.ServiceStatus) -> int:
    """Every worker reads on behalf of a TensorFlow job, so more workers must not pass for more demand."""
    readers = [entry.reader for entry in status.readers]
    relayed = [(each.job, each.pipeline) for each in readers if each.job.partition(" ")[0] == "tf.data"]
    return len(readers) - len(relayed) + len(set(relayed))


def _reach(reader: control.Reader) -> int:
    """How many processes the reader could keep at work, if there were enough."""
    if reader.parallelism < reader.connections:
        return reader.parallelism
    return min(reader.lanes or MAX_CONNECTIONS, MAX_CONNECTIONS)


def _bottleneck(status: control.ServiceStatus) -> str:
    """The verdict on the pipeline whose trainers wait most, as a word or a stage's name."""
    pipelines = sorted({entry.reader.pipeline for entry in status.readers})
    verdicts = [diagnose(status, pipeline)[0] for pipeline in pipelines]
    worst = max(verdicts, key=lambda verdict: verdict.waiting, default=None)
    if worst is None:
        return "idle"
    return worst.stage if worst.kind == "stage" and worst.stage else worst.kind
