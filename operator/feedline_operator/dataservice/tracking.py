"""What the operator remembers of a dispatcher's figures, and which of them the status shows. No I/O."""

from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from feedline_operator.api.dataservice import Autoscaling, DataService
from feedline_operator.dataservice.autoscaling import Pool, resize, within_bounds
from feedline_operator.dataservice.load import Load
from feedline_operator.objects.conditions import Problem, condition_of

SCALING_LIMITED = "ScalingLimited"

_LEAST_PATIENCE = 4.0
_READERS_PATIENCE = 8.0
_VERDICT_PATIENCE = 60.0
_MAX_BOTTLENECK_LENGTH = 63

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """All that a pass needs of the figures, so that only a change to it calls for one."""

    size: int
    why: str = ""
    readers: int | None = None
    bottleneck: str | None = None
    limit: Problem | None = None
    unreachable: bool = False


@dataclass(frozen=True)
class _Steady(Generic[T]):
    """A value that gives way only once it has been absent for as long as it had been present."""

    value: T
    first_seen: float
    last_seen: float

    def on_probation(self) -> "_Steady[T]":
        return replace(self, first_seen=self.last_seen)

    def after(self, value: T, now: float, most_patience: float) -> "_Steady[T]":
        if value == self.value:
            return replace(self, last_seen=now)
        patience = min(most_patience, _LEAST_PATIENCE + self.last_seen - self.first_seen)
        return _Steady(value, now, now) if now - self.last_seen >= patience else self


@dataclass(frozen=True, kw_only=True)
class Track:
    uid: str
    rules: Autoscaling | None = None
    pool: Pool
    readers: _Steady[int | None]
    bottleneck: _Steady[str | None]
    limit: _Steady[Problem | None]
    workers: int | None = None
    answered: bool = True

    @classmethod
    def resume(cls, service: DataService, now: float) -> Self:
        """Goes on from the status, so that the operator's own restart changes nothing."""
        status, limited = service.status, condition_of(service, SCALING_LIMITED)
        known = limited and limited.status == "True" and status.readers is not None
        return cls(
            uid=service.metadata.uid,
            pool=Pool(status.wanted_workers or 0),
            readers=_Steady(status.readers, now, now),
            bottleneck=_Steady(status.bottleneck, now, now),
            limit=_Steady(Problem(limited.reason, limited.message) if limited and known else None, now, now),
        )

    @property
    def reading(self) -> Reading:
        return Reading(
            size=self.pool.size,
            why=self.pool.why,
            readers=self.readers.value,
            bottleneck=self.bottleneck.value,
            limit=self.limit.value,
            unreachable=not self.answered and self.readers.value is None,
        )

    def under(self, service: DataService, *, keep_one: bool) -> Self:
        """Follows the spec. With `keep_one`, a pool that may sleep stays awake."""
        workers = service.spec.workers
        rules = workers.autoscaling
        if rules is None:
            return replace(self, rules=None, pool=Pool(workers.replicas, "workers.replicas asks"))
        if keep_one and self.pool.size and not rules.min_replicas:
            rules = rules.model_copy(update={"min_replicas": 1})
        return replace(self, rules=rules, pool=within_bounds(self.pool, rules))

    def after(self, load: Load | None, now: float) -> Self:
        """Takes in one poll. `load` is None if there was no answer."""
        pool = resize(self.pool, load, self.rules, now) if self.rules else self.pool
        if load and not load.settled:
            return replace(self, pool=pool, answered=True)
        readers = self.readers.after(
            load.readers if load else None, now, _READERS_PATIENCE if self.readers.value or not load else 0
        )
        # A verdict is about readers, so it comes and goes with them.
        same_audience = _audience(readers.value) == _audience(self.readers.value)
        patience = _VERDICT_PATIENCE if same_audience else 0
        # After workers come or go, another verdict is likely to be news rather than noise.
        workers = load.workers if load else self.workers
        shown = self.bottleneck if workers == self.workers else self.bottleneck.on_probation()
        # A pool that grows is not held back any more.
        limit_patience = patience if self.limit.value and pool.size <= self.pool.size else 0
        bottleneck = load.bottleneck[:_MAX_BOTTLENECK_LENGTH] if load else None
        return replace(
            self,
            pool=pool,
            readers=readers,
            bottleneck=shown.after(bottleneck, now, patience),
            limit=self.limit.after(pool.limit if readers.value else None, now, limit_patience),
            workers=workers,
            answered=load is not None,
        )

    def without_dispatcher(self, now: float) -> Self:
        nothing = _Steady[Any](None, now, now)
        track = self.after(None, now)
        return replace(track, readers=nothing, bottleneck=nothing, limit=nothing, answered=True)


def _audience(readers: int | None) -> bool | None:
    """Somebody, nobody, or unknown."""
    return None if readers is None else readers > 0
