"""Who is alive. This is all of a dispatcher's state, and heartbeats rebuild it. No I/O and no clock."""

import logging
import secrets
from collections import OrderedDict, deque
from typing import Generic, TypeVar

from feedline.version import __version__
from feedline.wire import control_pb2 as control
from feedline.wire.messages import decode_costs, encode_costs
from feedline.wire.rpc import HEARTBEAT_SECONDS

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 5 * HEARTBEAT_SECONDS
SETTLE_SECONDS = 3 * HEARTBEAT_SECONDS

_RATE_SAMPLES = 5
# Longer, since only some runs are measured.
_COST_SAMPLES = 30

Member = TypeVar("Member", control.Worker, control.Reader)


class _Entry(Generic[Member]):
    """A member's last few heartbeats."""

    def __init__(self) -> None:
        self.beats: deque[tuple[float, Member]] = deque(maxlen=_COST_SAMPLES)

    @property
    def latest(self) -> Member:
        return self.beats[-1][1]

    def rates(self) -> control.Rates:
        (began, first), (ended, last) = self.beats[-min(len(self.beats), _RATE_SAMPLES)], self.beats[-1]
        if ended <= began:
            return control.Rates()

        def rate(name: str) -> float:
            return max(0.0, float(getattr(last.totals, name) - getattr(first.totals, name)) / (ended - began))

        return control.Rates(
            steps=rate("steps"),
            bytes=rate("bytes"),
            busy=rate("busy_seconds"),
            wait=rate("wait_seconds"),
            held_up=rate("held_up_seconds"),
            send=rate("send_seconds"),
        )

    def recent_costs(self) -> dict[str, control.Costs]:
        earlier, recent = self.beats[0][1].totals.costs, {}
        for pipeline, message in self.latest.totals.costs.items():
            costs = decode_costs(message)
            if pipeline in earlier and earlier[pipeline].steps < costs.steps:
                costs.add(decode_costs(earlier[pipeline]), sign=-1)
            recent[pipeline] = encode_costs(costs)
        return recent


class _Roster(Generic[Member]):
    def __init__(self) -> None:
        # Longest silent first, so that expiry looks at no one else.
        self.entries: OrderedDict[str, _Entry[Member]] = OrderedDict()

    def beat(self, member_id: str, member: Member, now: float) -> None:
        self.entries.setdefault(member_id, _Entry()).beats.append((now, member))
        self.entries.move_to_end(member_id)

    def expire(self, now: float) -> list[str]:
        expired = []
        for member_id, entry in self.entries.items():
            if now - entry.beats[-1][0] <= EXPIRY_SECONDS:
                break
            expired.append(member_id)
        for member_id in expired:
            del self.entries[member_id]
        return expired


class Registry:
    def __init__(self, now: float) -> None:
        self._started = now
        self._workers = _Roster[control.Worker]()
        self._readers = _Roster[control.Reader]()
        # Random, so that a version from before a restart never looks current.
        self._version = secrets.randbits(62) + 1

    def worker_heartbeat(self, request: control.WorkerHeartbeatRequest, now: float) -> None:
        self._expire(now)
        worker, worker_id = request.worker, request.worker.address.id
        known = self._workers.entries.get(worker_id)
        if request.leaving:
            if self._workers.entries.pop(worker_id, None):
                log.info("worker %s left", worker_id)
                self._version += 1
            return
        if not known:
            log.info("worker %s joined, with %d processes", worker_id, worker.address.processes)
        if not known or (known.latest.address, known.latest.draining) != (worker.address, worker.draining):
            self._version += 1
        self._workers.beat(worker_id, worker, now)

    def reader_heartbeat(
        self, request: control.ReaderHeartbeatRequest, now: float
    ) -> control.ReaderHeartbeatResponse:
        self._expire(now)
        response = control.ReaderHeartbeatResponse(settled=self.settled(now))
        if request.leaving:
            self._readers.entries.pop(request.reader.id, None)
            return response
        self._readers.beat(request.reader.id, request.reader, now)
        if request.listing_version != self._version:
            response.listing.CopyFrom(self._listing(request.reader.pipeline))
        return response

    def workers(self, now: float) -> dict[str, control.Worker]:
        """By id."""
        self._expire(now)
        return {worker_id: entry.latest for worker_id, entry in sorted(self._workers.entries.items())}

    def settled(self, now: float) -> bool:
        return now - self._started >= SETTLE_SECONDS

    def status(self, now: float) -> control.ServiceStatus:
        self._expire(now)
        status = control.ServiceStatus(version=__version__, uptime_seconds=now - self._started)
        for _, worker in sorted(self._workers.entries.items()):
            status.workers.add(worker=worker.latest, rates=worker.rates(), recent_costs=worker.recent_costs())
        readers = self._readers.entries.values()
        for reader in sorted(readers, key=lambda e: (e.latest.job, e.latest.pipeline, e.latest.rank)):
            status.readers.add(reader=reader.latest, rates=reader.rates())
        return status

    def _listing(self, pipeline: str) -> control.Listing:
        serving = [entry.latest for entry in self._workers.entries.values() if not entry.latest.draining]
        return control.Listing(
            version=self._version,
            workers=[worker.address for worker in serving if pipeline in worker.pipelines],
            pipelines=sorted({name for worker in serving for name in worker.pipelines}),
        )

    def _expire(self, now: float) -> None:
        self._readers.expire(now)
        for worker_id in self._workers.expire(now):
            log.warning("worker %s is gone: no heartbeat for %.0f s", worker_id, EXPIRY_SECONDS)
            self._version += 1
