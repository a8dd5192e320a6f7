"""A service's status as plain JSON, for `feedline status --json` and the dispatcher's /status page."""

import dataclasses
from typing import Any

from feedline.pipeline.costs import Costs
from feedline.service.verdict import PoolLoad, ReaderLoad, Verdict, judge
from feedline.wire import control_pb2 as control
from feedline.wire.address import Address
from feedline.wire.messages import sum_costs


def status_document(status: control.ServiceStatus, dispatcher_host: str) -> dict[str, Any]:
    offered = {name for entry in status.workers for name in entry.worker.pipelines}
    read = {entry.reader.pipeline for entry in status.readers}
    return {
        "version": status.version,
        "uptime_seconds": status.uptime_seconds,
        "pipelines": sorted(offered),
        "diagnosis": {name: _diagnosis(status, name) for name in sorted(offered | read)},
        "workers": [_worker(entry.worker, entry.rates, dispatcher_host) for entry in status.workers],
        "readers": [_reader(entry.reader, entry.rates) for entry in status.readers],
    }


def diagnose(status: control.ServiceStatus, pipeline: str) -> tuple[Verdict, Costs]:
    workers = [e for e in status.workers if pipeline in e.worker.pipelines and not e.worker.draining]
    readers = [reader_load(e.reader, e.rates) for e in status.readers if e.reader.pipeline == pipeline]
    pool = PoolLoad(
        len(workers),
        sum(e.worker.address.processes for e in workers),
        sum(e.rates.busy for e in workers),
        sum(e.rates.send for e in workers),
    )
    costs = sum_costs(e.recent_costs[pipeline] for e in workers if pipeline in e.recent_costs)
    return judge(readers, pool, costs), costs


def reader_load(reader: control.Reader, rates: control.Rates) -> ReaderLoad:
    return ReaderLoad(rates.steps, min(1.0, rates.wait), reader.parallelism, rates.held_up, reader.lanes)


def _diagnosis(status: control.ServiceStatus, pipeline: str) -> dict[str, Any]:
    verdict, costs = diagnose(status, pipeline)
    return {"verdict": dataclasses.asdict(verdict), "stages": costs.table()}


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
        "device": reader.device,
        "lanes": reader.lanes,
        "epoch": reader.epoch,
        "row": reader.row,
        "connections": reader.connections,
        "skipped": reader.totals.skipped,
        "wait_seconds": reader.totals.wait_seconds,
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
