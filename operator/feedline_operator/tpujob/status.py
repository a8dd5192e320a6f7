"""Decides a TPUJob's status from what its Job and pods report."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from feedline.tpu import Resolver
from feedline_operator.api.kinds import Manifest
from feedline_operator.api.tpujob import ResolverStatus, State, TPUJob, TPUJobStatus
from feedline_operator.objects.conditions import Finding, Problem, build_condition, news, true_condition
from feedline_operator.objects.diagnosis import diagnose, phase_of
from feedline_operator.objects.metadata import is_owned_by, is_terminating
from feedline_operator.reconciler import Outcome
from feedline_operator.tpujob.blame import explain_failure
from feedline_operator.tpujob.hosts import gang_of

RUNNING = "Running"
FINAL_STATES = ("Succeeded", "Failed")

_JOB_DELETED = Problem("JobDeleted", "The hosts' Job was deleted before it was seen to end")
_WAITING_FOR_OLD_PODS = Finding("WaitingForOldPods", "An earlier Job's pods are ending")


@dataclass(frozen=True, kw_only=True)
class Observed:
    batch_job: Manifest | None
    pods: list[Manifest]
    obstacle: Problem | None = None
    """What kept the children from being written in this pass."""
    refusal: str | None = None
    """Why the Job last failed to create a pod."""


def decide(job: TPUJob, observed: Observed, now: datetime) -> Outcome:
    gang = gang_of(job)
    resolver = Resolver(gang.coordinator, job_name=gang.job_name)
    state, why = _assess(job.status, observed, len(gang.hosts))
    conditions = [build_condition(job, RUNNING, state == "Running", why, now)]
    if state in FINAL_STATES:
        conditions.append(build_condition(job, state, True, why, now))
    status = TPUJobStatus(
        observed_generation=job.metadata.generation,
        state=state,
        hosts=len(gang.hosts),
        job_uid=observed.batch_job["metadata"]["uid"] if observed.batch_job else job.status.job_uid,
        resolver=ResolverStatus(job_name=gang.job_name, master=resolver.master),
        conditions=conditions,
    )
    # A refused pod changes no object that we watch.
    unwatched = observed.obstacle is not None or lacks_pods(observed.batch_job, observed.pods)
    return Outcome(status, news(job, RUNNING, why), retry=unwatched and state not in FINAL_STATES)


def lacks_pods(batch_job: Manifest | None, pods: list[Manifest]) -> bool:
    return batch_job is not None and _host_phases(batch_job, pods).total() < batch_job["spec"]["completions"]


def _assess(previous: TPUJobStatus, observed: Observed, hosts: int) -> tuple[State, Finding]:
    batch_job = observed.batch_job
    if batch_job is None:
        if previous.job_uid:
            return "Failed", _JOB_DELETED
        return "Pending", observed.obstacle or _WAITING_FOR_OLD_PODS
    if true_condition(batch_job, "Complete"):
        return "Succeeded", Finding("Completed", f"{hosts} of {hosts} hosts exited with code 0")

    pods = _pods_of(batch_job, observed.pods)
    # FailureTarget comes first, while the other hosts are still being stopped.
    failure = true_condition(batch_job, "FailureTarget", "Failed")
    if is_terminating(batch_job) and not (failure and _precedes_deletion(failure, batch_job)):
        return "Failed", _JOB_DELETED
    if failure:
        return "Failed", Problem("HostFailed", explain_failure(failure, pods))

    phases = _host_phases(batch_job, observed.pods)
    # The Job's count lags behind its pods, and a host that has started never waits again.
    started = hosts if previous.state == "Running" else phases.total() - phases["Pending"]
    progress = f"{min(started, hosts)} of {hosts} hosts have started"
    if started >= hosts:
        return "Running", Finding("HostsRunning", progress)
    refused = Problem("PodsRefused", observed.refusal) if observed.refusal else None
    return "Pending", observed.obstacle or refused or diagnose(pods) or Finding("WaitingForHosts", progress)


def _precedes_deletion(failure: Manifest, batch_job: Manifest) -> bool:
    """The pods of a Job that is being deleted die of that, which says nothing about the training."""
    return bool(failure["lastTransitionTime"] < batch_job["metadata"]["deletionTimestamp"])


def _host_phases(batch_job: Manifest, pods: list[Manifest]) -> Counter[str]:
    """How many hosts are in each phase, with those that have succeeded and whose pods are gone."""
    phases = Counter(map(phase_of, _pods_of(batch_job, pods)))
    return phases | Counter(Succeeded=batch_job.get("status", {}).get("succeeded", 0))


def _pods_of(batch_job: Manifest, pods: list[Manifest]) -> list[Manifest]:
    return [pod for pod in pods if is_owned_by(pod, batch_job["metadata"]["uid"])]
