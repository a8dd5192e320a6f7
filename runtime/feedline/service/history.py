"""A member's last few heartbeats, and the rates that follow from them."""

from collections import deque
from typing import Generic, TypeVar

from feedline.wire import control_pb2 as control
from feedline.wire.rpc import HEARTBEAT_SECONDS

_RATE_SECONDS = 4
# Longer, since only some runs are measured.
_COST_SECONDS = 29

Member = TypeVar("Member", control.Worker, control.Reader)


class History(Generic[Member]):
    def __init__(self) -> None:
        self._beats: deque[tuple[float, Member]] = deque(maxlen=1 + round(_COST_SECONDS / HEARTBEAT_SECONDS))
        self._summary: bytes | None = None

    def add(self, member: Member, now: float) -> None:
        self._beats.append((now, member))
        self._summary = None

    @property
    def heard(self) -> float:
        return self._beats[-1][0]

    @property
    def latest(self) -> Member:
        return self._beats[-1][1]

    def summary(self, pause: float) -> bytes:
        """A serialized status with this member alone. `pause` is the time between its heartbeats."""
        if self._summary is None:
            status, latest = control.ServiceStatus(), self.latest
            if isinstance(latest, control.Worker):
                entry = status.workers.add(worker=latest)
                self._write_rates(entry.rates, pause)
                self._write_recent_costs(entry, pause)
            else:
                self._write_rates(status.readers.add(reader=latest).rates, pause)
            self._summary = status.SerializeToString()
        return self._summary

    def _earlier(self, seconds: float, pause: float) -> tuple[float, Member]:
        return self._beats[-min(len(self._beats), 1 + round(seconds / pause))]

    def _write_rates(self, rates: control.Rates, pause: float) -> None:
        (began, first), (ended, last) = self._earlier(_RATE_SECONDS, pause), self._beats[-1]
        if ended <= began:
            return
        old, new, seconds = first.totals, last.totals, ended - began
        rates.steps = max(0, new.steps - old.steps) / seconds
        rates.bytes = max(0, new.bytes - old.bytes) / seconds
        rates.busy = max(0, new.busy_seconds - old.busy_seconds) / seconds
        rates.wait = max(0, new.wait_seconds - old.wait_seconds) / seconds
        rates.held_up = max(0, new.held_up_seconds - old.held_up_seconds) / seconds
        rates.send = max(0, new.send_seconds - old.send_seconds) / seconds

    def _write_recent_costs(self, entry: control.ServiceStatus.WorkerEntry, pause: float) -> None:
        earlier = self._earlier(_COST_SECONDS, pause)[1].totals.costs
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
