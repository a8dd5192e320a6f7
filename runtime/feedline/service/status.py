"""A service's status as plain JSON, for `feedline status --json` and the dispatcher's /status page."""

from typing import Any

from feedline.wire import control_pb2 as control
from feedline.wire.address import Address


def status_document(status: control.ServiceStatus, dispatcher_host: str) -> dict[str, Any]:
    return {
        "version": status.version,
        "uptime_seconds": status.uptime_seconds,
        "pipelines": sorted({name for entry in status.workers for name in entry.worker.pipelines}),
        "workers": [_worker(entry.worker, entry.rates, dispatcher_host) for entry in status.workers],
        "readers": [_reader(entry.reader, entry.rates) for entry in status.readers],
    }


def _worker(worker: control.Worker, rates: control.Rates, dispatcher_host: str) -> dict[str, Any]:
    host, processes = worker.address.host or dispatcher_host, worker.address.processes
    healthy = "serving" if worker.ready_processes == processes else "restarting"
    return {
        "id": worker.address.id,
        "address": str(Address(host, worker.control_port)),
        "data_address": str(Address(host, worker.address.data_port)),
        "pid": worker.pid,
        "state": "draining" if worker.draining else healthy,
        "pipelines": list(worker.pipelines),
        "processes": processes,
        "restarts": worker.restarts,
        "busy": min(1.0, rates.busy / max(1, processes)),
        **_traffic(worker.totals, rates),
    }


def _reader(reader: control.Reader, rates: control.Rates) -> dict[str, Any]:
    return {
        "id": reader.id,
        "job": reader.job,
        "pipeline": reader.pipeline,
        "rank": reader.rank,
        "world_size": reader.world_size,
        "epoch": reader.epoch,
        "row": reader.row,
        "connections": reader.connections,
        "waiting": min(1.0, rates.wait),
        **_traffic(reader.totals, rates),
    }


def _traffic(totals: control.Totals, rates: control.Rates) -> dict[str, Any]:
    return {
        "steps": totals.steps,
        "bytes": totals.bytes,
        "steps_per_second": rates.steps,
        "bytes_per_second": rates.bytes,
    }
