"""Who is alive. This is all of a dispatcher's state, and heartbeats rebuild it. No I/O and no clock."""

import logging
import secrets
from collections import OrderedDict, deque
from typing import Generic, TypeVar

from feedline.errors import RefusedError, UnavailableError
from feedline.service.seats import Seats
from feedline.version import __version__
from feedline.wire import control_pb2 as control
from feedline.wire.rpc import HEARTBEAT_SECONDS

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 5 * HEARTBEAT_SECONDS
SETTLE_SECONDS = 3 * HEARTBEAT_SECONDS

MAX_WORKERS = 8192
MAX_READERS = 65536
MAX_PROCESSES = 4096
"""Of one worker."""
MAX_HEARTBEAT_BYTES = 256 << 10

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

    def write_rates(self, rates: control.Rates) -> None:
        (began, first), (ended, last) = self.beats[-min(len(self.beats), _RATE_SAMPLES)], self.beats[-1]
        if ended <= began:
            return
        old, new, seconds = first.totals, last.totals, ended - began
        rates.steps = max(0, new.steps - old.steps) / seconds
        rates.bytes = max(0, new.bytes - old.bytes) / seconds
        rates.busy = max(0, new.busy_seconds - old.busy_seconds) / seconds
        rates.wait = max(0, new.wait_seconds - old.wait_seconds) / seconds
        rates.held_up = max(0, new.held_up_seconds - old.held_up_seconds) / seconds
        rates.send = max(0, new.send_seconds - old.send_seconds) / seconds

    def write_recent_costs(self, entry: control.ServiceStatus.WorkerEntry) -> None:
        earlier = self.beats[0][1].totals.costs
        for pipeline, total in self.latest.totals.costs.items():
            recent = entry.recent_costs[pipeline]
            recent.CopyFrom(total)
            if pipeline in earlier and (old := earlier[pipeline]).steps < total.steps:
                _subtract(recent, old)


def _subtract(costs: control.Costs, earlier: control.Costs) -> None:
    """In place, since converting a large pool's costs would be most of a dispatcher's work."""
    costs.steps -= earlier.steps
    costs.queued_seconds -= earlier.queued_seconds
    old_stages = {stage.name: stage for stage in earlier.stages}
    for stage in costs.stages:
        if (old := old_stages.get(stage.name)) is not None:
            stage.wall_seconds -= old.wall_seconds
            stage.cpu_seconds -= old.cpu_seconds
            stage.device_seconds -= old.device_seconds
            stage.bytes -= old.bytes


class _Roster(Generic[Member]):
    def __init__(self, kind: str, limit: int) -> None:
        self._kind, self._limit = kind, limit
        # Longest silent first, so that expiry looks at no one else.
        self.entries: OrderedDict[str, _Entry[Member]] = OrderedDict()

    def beat(self, member_id: str, member: Member, now: float) -> None:
        if member_id not in self.entries:
            if len(self.entries) >= self._limit:
                raise UnavailableError(f"the dispatcher has {self._limit} {self._kind} already")
            self.entries[member_id] = _Entry()
        self.entries[member_id].beats.append((now, member))
        self.entries.move_to_end(member_id)

    def expire(self, now: float) -> dict[str, Member]:
        expired = {}
        for member_id, entry in self.entries.items():
            if now - entry.beats[-1][0] <= EXPIRY_SECONDS:
                break
            expired[member_id] = entry.latest
        for member_id in expired:
            del self.entries[member_id]
        return expired


class Registry:
    def __init__(self, now: float) -> None:
        self._started = now
        self._workers = _Roster[control.Worker]("workers", MAX_WORKERS)
        self._readers = _Roster[control.Reader]("readers", MAX_READERS)
        self._seats: dict[str, Seats] = {}  # by pipeline
        # Random, so that a version from before a restart never looks current.
        self._version = secrets.randbits(62) + 1
        self._listings: dict[str | None, control.Listing] = {}  # None: for a pipeline that nobody offers

    def worker_heartbeat(self, request: control.WorkerHeartbeatRequest, now: float) -> None:
        """Raises `RefusedError` for a bad heartbeat, and `UnavailableError` if there is no room."""
        self._expire(now)
        worker, worker_id = request.worker, request.worker.address.id
        _require_small(request)
        if worker.address.processes > MAX_PROCESSES:
            raise RefusedError(f"a worker may have at most {MAX_PROCESSES} processes")
        known = self._workers.entries.get(worker_id)
        if request.leaving:
            if self._workers.entries.pop(worker_id, None):
                log.info("worker %s left", worker_id)
                self._note_change()
            return
        before = known and (known.latest.address, known.latest.draining)
        self._workers.beat(worker_id, worker, now)
        if not known:
            log.info("worker %s joined, with %d processes", worker_id, worker.address.processes)
        if before != (worker.address, worker.draining):
            self._note_change()

    def reader_heartbeat(
        self, request: control.ReaderHeartbeatRequest, now: float
    ) -> control.ReaderHeartbeatResponse:
        self._expire(now)
        response = control.ReaderHeartbeatResponse(settled=self.settled(now))
        _require_small(request)
        reader, seat = request.reader, 0
        known = self._readers.entries.get(reader.id)
        if known and (request.leaving or known.latest.pipeline != reader.pipeline):
            self._unseat(self._readers.entries.pop(reader.id).latest)
        if request.leaving:
            return response
        self._readers.beat(reader.id, reader, now)
        if request.HasField("seat"):
            if reader.pipeline not in self._seats:
                self._seats[reader.pipeline] = Seats()
            seat = self._seats[reader.pipeline].seat(reader.id, request.seat, now)
        if (request.listing_version, request.seat) != (self._version, seat):
            response.listing.CopyFrom(self._listing(reader.pipeline))
            response.listing.seat = seat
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
            entry = status.workers.add(worker=worker.latest)
            worker.write_rates(entry.rates)
            worker.write_recent_costs(entry)
        readers = self._readers.entries.values()
        for reader in sorted(readers, key=lambda e: (e.latest.job, e.latest.pipeline, e.latest.rank)):
            reader.write_rates(status.readers.add(reader=reader.latest).rates)
        return status

    def _listing(self, pipeline: str) -> control.Listing:
        """Built once for each change, since every reader asks for it within a second."""
        if not self._listings:
            serving = [entry.latest for entry in self._workers.entries.values() if not entry.latest.draining]
            offered = sorted({name for worker in serving for name in worker.pipelines})
            self._listings[None] = control.Listing(version=self._version, pipelines=offered)
        empty = self._listings[None]
        if pipeline not in self._listings and pipeline in empty.pipelines:
            workers = (entry.latest for entry in self._workers.entries.values())
            self._listings[pipeline] = control.Listing(
                version=self._version,
                workers=[
                    each.address for each in workers if pipeline in each.pipelines and not each.draining
                ],
                pipelines=empty.pipelines,
            )
        return self._listings.get(pipeline, empty)

    def _note_change(self) -> None:
        self._version += 1
        self._listings.clear()

    def _unseat(self, reader: control.Reader) -> None:
        if seats := self._seats.get(reader.pipeline):
            seats.release(reader.id)
            if not seats:
                del self._seats[reader.pipeline]

    def _expire(self, now: float) -> None:
        for reader in self._readers.expire(now).values():
            self._unseat(reader)
        for worker_id in self._workers.expire(now):
            log.warning("worker %s is gone: no heartbeat for %.0f s", worker_id, EXPIRY_SECONDS)
            self._note_change()


def _require_small(request: control.WorkerHeartbeatRequest | control.ReaderHeartbeatRequest) -> None:
    if (size := request.ByteSize()) > MAX_HEARTBEAT_BYTES:
        raise RefusedError(f"a heartbeat of {size} bytes is past the limit of {MAX_HEARTBEAT_BYTES}")
