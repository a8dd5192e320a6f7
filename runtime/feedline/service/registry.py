"""Who is alive. This is all of a dispatcher's state, and heartbeats rebuild it. No I/O and no clock."""

import logging
import secrets
from collections import OrderedDict
from typing import Any, Generic

from feedline.errors import RefusedError, UnavailableError
from feedline.service.history import History, Member
from feedline.service.seats import Seats
from feedline.version import __version__
from feedline.wire import control_pb2 as control
from feedline.wire.rpc import HEARTBEAT_SECONDS, heartbeat_pause

log = logging.getLogger(__name__)

# Each call costs the dispatcher about half a millisecond, so the members of a large service call less often.
HEARTBEATS_PER_SECOND = 250
# These two stretch with the heartbeat.
EXPIRY_SECONDS = 5 * HEARTBEAT_SECONDS
SETTLE_SECONDS = 3 * HEARTBEAT_SECONDS

MAX_WORKERS = 8192
MAX_READERS = 65536
MAX_PROCESSES = 4096
"""Of one worker."""
MAX_HEARTBEAT_BYTES = 256 << 10


def pause_for(members: int) -> float:
    """The time between two heartbeats of one member."""
    return heartbeat_pause(members / HEARTBEATS_PER_SECOND)


def is_settled(uptime: float, members: int) -> bool:
    """Whether all that were alive when the dispatcher started have had time to call."""
    return uptime >= SETTLE_SECONDS * pause_for(members) / HEARTBEAT_SECONDS


class _Roster(Generic[Member]):
    def __init__(self, kind: str, limit: int) -> None:
        self._kind, self._limit = kind, limit
        # Longest silent first, so that expiry looks at no one else.
        self.entries: OrderedDict[str, History[Member]] = OrderedDict()

    def beat(self, member_id: str, member: Member, now: float) -> None:
        if member_id not in self.entries:
            if len(self.entries) >= self._limit:
                raise UnavailableError(f"the dispatcher has {self._limit} {self._kind} already")
            self.entries[member_id] = History()
        self.entries[member_id].add(member, now)
        self.entries.move_to_end(member_id)

    def expire(self, heard_before: float) -> dict[str, Member]:
        expired = {}
        for member_id, entry in self.entries.items():
            if entry.heard >= heard_before:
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
        response = control.ReaderHeartbeatResponse(settled=self.settled(now), pause_seconds=self.pause)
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

    @property
    def reader_count(self) -> int:
        return len(self._readers.entries)

    @property
    def pause(self) -> float:
        return pause_for(len(self._workers.entries) + self.reader_count)

    def settled(self, now: float) -> bool:
        return is_settled(now - self._started, len(self._workers.entries) + self.reader_count)

    def status(self, now: float) -> control.ServiceStatus:
        self._expire(now)
        pause, workers = self.pause, self._workers.entries
        readers = sorted(
            self._readers.entries.values(), key=lambda e: (e.latest.job, e.latest.pipeline, e.latest.rank)
        )
        members: list[History[Any]] = [*(workers[worker_id] for worker_id in sorted(workers)), *readers]
        # Joining serialized messages joins their repeated fields.
        status = control.ServiceStatus.FromString(b"".join(member.summary(pause) for member in members))
        status.version, status.uptime_seconds = __version__, now - self._started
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
        silence = EXPIRY_SECONDS * self.pause / HEARTBEAT_SECONDS
        for reader in self._readers.expire(now - silence).values():
            self._unseat(reader)
        for worker_id in self._workers.expire(now - silence):
            log.warning("worker %s is gone: no heartbeat for %.0f s", worker_id, silence)
            self._note_change()


def _require_small(request: control.WorkerHeartbeatRequest | control.ReaderHeartbeatRequest) -> None:
    if (size := request.ByteSize()) > MAX_HEARTBEAT_BYTES:
        raise RefusedError(f"a heartbeat of {size} bytes is past the limit of {MAX_HEARTBEAT_BYTES}")
