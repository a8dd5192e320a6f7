"""Decides a DataService's status from what its children and its dispatcher report."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from feedline_operator.api.dataservice import DataService, DataServiceStatus, Defaults, service_address
from feedline_operator.api.kinds import Manifest
from feedline_operator.dataservice import names
from feedline_operator.dataservice.rollout import count, has_old_pods, is_about_to_roll, is_rolled_out
from feedline_operator.dataservice.tracking import SCALING_LIMITED, Reading
from feedline_operator.objects.conditions import Finding, Problem, build_condition, condition_of, news
from feedline_operator.objects.metadata import selector, selector_text
from feedline_operator.reconciler import Outcome

READY = "Ready"

_WAITING_FOR_DISPATCHER = Finding("WaitingForDispatcher", "The dispatcher is starting")
_UNLIMITED = Finding("FollowingDemand", "The pool can follow the trainers' demand")
_UNREACHABLE = Problem(
    "DispatcherUnreachable",
    f"The operator gets no figures from port {names.HTTP_PORT} of the dispatcher, so the pool holds its size",
)


@dataclass(frozen=True)
class Workload:
    manifest: Manifest | None
    problem: Problem | None = None
    """Why the pods of its current template do not run."""
    unexplained: bool = False
    """It may have a problem of which no watch would tell us."""


@dataclass(frozen=True, kw_only=True)
class Observed:
    dispatcher: Workload
    workers: Workload
    reading: Reading
    defaults: Defaults
    obstacle: Finding | None = None
    """What kept the children from being written in this pass."""


def decide(service: DataService, observed: Observed, now: datetime) -> Outcome:
    shortfall = _shortfall(observed)
    why = shortfall or Finding("Serving", _worker_count(observed))
    conditions = [build_condition(service, READY, shortfall is None, why, now)]
    events = [*_changes(service, observed), *news(service, READY, why)]
    if service.spec.workers.autoscaling:
        limit = _scaling_limit(observed)
        conditions.append(
            build_condition(service, SCALING_LIMITED, limit is not None, limit or _UNLIMITED, now)
        )
        events += _scaling_news(service, limit)
    status = DataServiceStatus(
        observed_generation=service.metadata.generation,
        address=service_address(service.key),
        profiler_address=_profiler_address(service),
        workers=count(observed.workers.manifest, "replicas"),
        ready_workers=count(observed.workers.manifest, "readyReplicas"),
        wanted_workers=observed.reading.size,
        readers=observed.reading.readers,
        bottleneck=observed.reading.bottleneck,
        defaults=observed.defaults,
        selector=selector_text(selector(service, names.WORKER)),
        conditions=conditions,
    )
    retry = observed.obstacle is not None or observed.dispatcher.unexplained or observed.workers.unexplained
    # Both conditions may have the same news.
    return Outcome(status, tuple(dict.fromkeys(events)), retry=retry)


def _profiler_address(service: DataService) -> str | None:
    if not service.spec.profiler.enabled:
        return None
    return service_address(service.key._replace(name=names.profiler_name(service)))


def _shortfall(observed: Observed) -> Finding | None:
    dispatcher, workers = observed.dispatcher.manifest, observed.workers.manifest
    if problem := observed.obstacle or observed.dispatcher.problem or observed.workers.problem:
        return problem
    if is_about_to_roll(dispatcher) or has_old_pods(dispatcher):
        return Finding("RollingOut", "The dispatcher is being replaced")
    if not is_rolled_out(dispatcher):
        return _WAITING_FOR_DISPATCHER
    if is_rolled_out(workers):
        return None
    if is_about_to_roll(workers):
        return Finding("RollingOut", "The workers' spec has changed")
    if has_old_pods(workers):
        current, total = count(workers, "updatedReplicas"), count(workers, "replicas")
        return Finding("RollingOut", f"{current} of {total} workers run the current spec")
    return Finding("WaitingForWorkers", _worker_count(observed))


def _worker_count(observed: Observed) -> str:
    ready = count(observed.workers.manifest, "readyReplicas")
    return f"Workers: {ready} ready, {observed.reading.size} wanted"


def _scaling_limit(observed: Observed) -> Finding | None:
    reading, workers = observed.reading, observed.workers
    if reading.unreachable:
        return _UNREACHABLE
    if workers.problem and count(workers.manifest, "readyReplicas") < reading.size:
        return workers.problem
    return _WAITING_FOR_DISPATCHER if reading.readers is None else reading.limit


def _scaling_news(service: DataService, limit: Finding | None) -> tuple[Finding, ...]:
    """A limit and its end. `Ready` tells of the dispatcher's start."""
    if limit is _WAITING_FOR_DISPATCHER:
        return ()
    previous = condition_of(service, SCALING_LIMITED)
    if limit is None and (previous is None or previous.reason == _WAITING_FOR_DISPATCHER.reason):
        return ()
    return news(service, SCALING_LIMITED, limit or _UNLIMITED)


def _changes(service: DataService, observed: Observed) -> Iterator[Finding]:
    before, reading = service.status, observed.reading
    if before.wanted_workers is not None and before.wanted_workers != reading.size:
        reason = "ScaledUp" if reading.size > before.wanted_workers else "ScaledDown"
        yield Finding(reason, f"Workers: from {before.wanted_workers} to {reading.size}, as {reading.why}")
    if before.defaults and before.defaults.worker.image != observed.defaults.worker.image:
        old, new = before.defaults.worker.image, observed.defaults.worker.image
        yield Finding("ImageChanged", f"The workers' image changes from {old} to {new}")
