"""Decides a TPUJob's status from what its Job and pods report."""

from dataclasses import dataclass
from datetime import datetime

from feedline.tpu import Resolver
from feedline_operator.api.kinds import Manifest
from feedline_operator.api.tpujob import ResolverStatus, State, TPUJob, TPUJobStatus
from feedline_operator.objects.conditions import Finding, Problem, build_condition, news, true_condition
from feedline_operator.objects.diagnosis import container_statuses, describe_exit, diagnose
from feedline_operator.objects.metadata import is_owned_by, is_terminating, name_of
from feedline_operator.reconciler import Outcome
from feedline_operator.tpujob.hosts import gang_of

RUNNING = "Running"
FINAL_STATES = ("Succeeded", "Failed")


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
    resolver = Resolver.for_gang(gang)
    state, why = _assess(observed, len(gang.hosts))
    conditions = [build_condition(job, RUNNING, state == "Running", why, now)]
    if state in FINAL_STATES:
        conditions.append(build_condition(job, state, True, why, now))
    status = TPUJobStatus(
        observed_generation=job.metadata.generation,
        state=state,
        hosts=len(gang.hosts),
        resolver=ResolverStatus(job_name=resolver.job_name, master=resolver.master),
        conditions=conditions,
    )
    # A refused pod changes no object that we watch.
    unwatched = observed.obstacle is not None or lacks_pods(observed.batch_job, observed.pods)
    return Outcome(status, news(job, RUNNING, why), retry=unwatched and state not in FINAL_STATES)


def lacks_pods(batch_job: Manifest | None, pods: list[Manifest]) -> bool:
    return batch_job is not None and len(_pods_of(batch_job, pods)) < batch_job["spec"]["completions"]


def _assess(observed: Observed, hosts: int) -> tuple[State, Finding]:
    batch_job = observed.batch_job
    if batch_job and true_condition(batch_job, "Complete"):
        return "Succeeded", Finding("Completed", f"{hosts} of {hosts} hosts exited with code 0")
    # The pods of a Job that is being deleted die of that, which says nothing about the training.
    if batch_job is None or is_terminating(batch_job):
        return "Pending", observed.obstacle or Finding(
            "WaitingForOldPods", "An earlier Job's pods are ending"
        )

    pods = _pods_of(batch_job, observed.pods)
    # FailureTarget comes first, while the other hosts are still being stopped.
    if failure := true_condition(batch_job, "FailureTarget", "Failed"):
        return "Failed", Problem("HostFailed", _first_failure(pods) or _unexplained(failure))
    started = sum(pod.get("status", {}).get("phase", "Pending") != "Pending" for pod in pods)
    progress = f"{min(started, hosts)} of {hosts} hosts have started"
    if started >= hosts:
        return "Running", Finding("HostsRunning", progress)
    refused = Problem("PodsRefused", observed.refusal) if observed.refusal else None
    return "Pending", observed.obstacle or refused or diagnose(pods) or Finding("WaitingForHosts", progress)


def _pods_of(batch_job: Manifest, pods: list[Manifest]) -> list[Manifest]:
    return [pod for pod in pods if is_owned_by(pod, batch_job["metadata"]["uid"])]


def _first_failure(pods: list[Manifest]) -> str | None:
    """The earliest failure, since the peers of a failed host soon fail too."""
    exits = [
        (ended.get("finishedAt") or "", is_terminating(pod), describe_exit(pod, container["name"], ended))
        for pod in pods
        for container in container_statuses(pod)
        if (ended := container.get("state", {}).get("terminated")) and ended["exitCode"] != 0
    ]
    if exits:
        return min(exits)[-1]
    for pod in pods:
        status = pod.get("status", {})
        if status.get("phase") == "Failed":
            return f"Pod {name_of(pod)} failed: {status.get('message', 'the kubelet gave no reason')}"
    return None


def _unexplained(failure: Manifest) -> str:
    return f"A host's pod failed and is gone: it was deleted, or its node was lost ({failure.get('reason')})"
