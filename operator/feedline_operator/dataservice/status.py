"""Decides a DataService's status from what its children report."""

from dataclasses import dataclass
from datetime import datetime

from feedline_operator.api.dataservice import DataService, DataServiceStatus, service_address
from feedline_operator.api.kinds import Manifest
from feedline_operator.dataservice import names
from feedline_operator.objects.conditions import Finding, Problem, build_condition, news, true_condition
from feedline_operator.objects.diagnosis import diagnose
from feedline_operator.objects.drift import stamp_of
from feedline_operator.objects.metadata import selector, selector_text
from feedline_operator.reconciler import Outcome

READY = "Ready"


@dataclass(frozen=True, kw_only=True)
class Observed:
    dispatcher: Manifest | None
    workers: Manifest | None
    pods: list[Manifest]
    obstacle: Problem | None = None
    """What kept the children from being written in this pass."""


def decide(service: DataService, observed: Observed, now: datetime) -> Outcome:
    shortfall = _shortfall(service, observed)
    why = shortfall or Finding("Serving", _worker_count(service, observed))
    status = DataServiceStatus(
        observed_generation=service.metadata.generation,
        address=service_address(service.key),
        profiler_address=_profiler_address(service),
        workers=_count(observed.workers, "replicas"),
        ready_workers=_count(observed.workers, "readyReplicas"),
        selector=selector_text(selector(service, names.WORKER)),
        conditions=[build_condition(service, READY, shortfall is None, why, now)],
    )
    return Outcome(status, news(service, READY, why), retry=observed.obstacle is not None)


def is_rolled_out(deployment: Manifest | None) -> bool:
    """Whether the Deployment has the pods that it wants, all current and ready, and no others."""
    if deployment is None or not _is_seen(deployment):
        return False
    wanted = deployment["spec"]["replicas"]
    return all(
        _count(deployment, field) == wanted for field in ("replicas", "updatedReplicas", "readyReplicas")
    )


def _profiler_address(service: DataService) -> str | None:
    if not service.spec.profiler.enabled:
        return None
    return service_address(service.key._replace(name=names.profiler_name(service)))


def _shortfall(service: DataService, observed: Observed) -> Finding | None:
    if observed.obstacle:
        return observed.obstacle
    for deployment in (observed.dispatcher, observed.workers):
        if deployment and not is_rolled_out(deployment) and (problem := _problem(deployment, observed.pods)):
            return problem
    if not is_rolled_out(observed.dispatcher):
        return Finding("WaitingForDispatcher", "The dispatcher is starting")
    if is_rolled_out(observed.workers):
        return None
    current, total = _count(observed.workers, "updatedReplicas"), _count(observed.workers, "replicas")
    if current < total:
        return Finding("RollingOut", f"{current} of {total} workers run the current spec")
    return Finding("WaitingForWorkers", _worker_count(service, observed))


def _problem(deployment: Manifest, pods: list[Manifest]) -> Problem | None:
    if _is_seen(deployment) and (refusal := true_condition(deployment, "ReplicaFailure")):
        return Problem("PodsRefused", refusal["message"])
    current = stamp_of(deployment["spec"]["template"])
    return diagnose(pod for pod in pods if stamp_of(pod) == current)


def _worker_count(service: DataService, observed: Observed) -> str:
    ready = _count(observed.workers, "readyReplicas")
    return f"Workers: {ready} ready, {service.spec.workers.replicas} wanted"


def _is_seen(deployment: Manifest) -> bool:
    """Whether the Deployment's status speaks of its present spec."""
    return bool(_count(deployment, "observedGeneration") >= deployment["metadata"]["generation"])


def _count(deployment: Manifest | None, field: str) -> int:
    return int(deployment.get("status", {}).get(field, 0)) if deployment else 0
