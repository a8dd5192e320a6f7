"""Decides a TPUJob's next status. Each restart is one such step, so it is written whole or not at all."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from feedline.tpu import ConfigError
from feedline_operator.api.kinds import Manifest
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.api.tpujob_status import FINAL_STATES, Incident, Launch, ResolverStatus, State
from feedline_operator.objects.conditions import Finding, Problem, build_condition, news
from feedline_operator.objects.diagnosis import is_being_created, is_finished
from feedline_operator.objects.metadata import name_of
from feedline_operator.reconciler import Outcome
from feedline_operator.tpujob.attempt import Attempt
from feedline_operator.tpujob.hosts import SLICE_LABEL, gang_of, shape_of, spec_digest
from feedline_operator.tpujob.timing import is_backing_off, is_overdue, next_backoff, seconds_to_next_alarm
from feedline_operator.tpujob.waiting import why_waiting

RUNNING = "Running"
SUSPENDED = "Suspended"


@dataclass(frozen=True, kw_only=True)
class Observed:
    pods: list[Manifest] = field(default_factory=list)
    attempt: Attempt | None = None
    """The one that the status says is under way."""
    launched: Launch | None = None
    """The one whose Jobs this pass has created."""
    data_service: Manifest | None = None
    obstacle: Finding | None = None
    """What kept the children from being written in this pass."""
    reported: Problem | None = None
    """What only events tell: a pod that is refused, or a volume that cannot be mounted."""


@dataclass(frozen=True)
class _Step:
    state: State
    why: Finding
    changes: dict[str, Any] = field(default_factory=dict)
    """To other fields of the status."""
    is_news: bool = False
    """Whether it deserves an event even if the reason is the same as before."""


def decide(job: TPUJob, observed: Observed, now: datetime) -> Outcome:
    """For a job that has not ended."""
    attempt = observed.attempt
    step = _during(job, attempt, observed, now) if attempt else _between(job, observed, now)
    changes = _description(job) | {
        "observed_generation": job.metadata.generation,
        "state": step.state,
        "start_time": None if step.state == "Suspended" else job.status.start_time or now,
        "launch": attempt.launch if attempt else None,
    }
    changes |= step.changes
    conditions = [build_condition(job, RUNNING, step.state == "Running", step.why, now)]
    if step.state == "Suspended":
        conditions.append(build_condition(job, SUSPENDED, True, step.why, now))
    elif any(each.type == SUSPENDED for each in job.status.conditions):
        conditions.append(
            build_condition(job, SUSPENDED, False, Finding("Resumed", "The job was resumed"), now)
        )
    if step.state in FINAL_STATES:
        conditions.append(build_condition(job, step.state, True, step.why, now))
        changes |= {"completion_time": now, "launch": None, "restart_time": None}

    hosts = attempt.hosts if attempt and changes["launch"] else []
    ready = sum(host.is_ready for host in hosts if SLICE_LABEL in host.batch_job["metadata"]["labels"])
    status = job.status.model_copy(update=changes | {"ready_hosts": ready, "conditions": conditions})
    return Outcome(
        status,
        (step.why,) if step.is_news else news(job, RUNNING, step.why),
        # A refused pod or a missing volume changes no object that we watch.
        retry=observed.obstacle is not None
        or any(is_being_created(host.pod) if host.pod else not host.had_pod for host in hosts),
        again_after=seconds_to_next_alarm(job, status, now),
    )


def _during(job: TPUJob, attempt: Attempt, observed: Observed, now: datetime) -> _Step:
    launch = attempt.launch
    if attempt.is_done:
        return _Step("Succeeded", Finding("Completed", "Every trainer exited with code 0"))
    if attempt.doubt:
        message = f"{attempt.doubt}. The job is not run again, since the training may be complete"
        return _Step("Failed", Problem("OutcomeUnknown", message))
    if is_overdue(job, now):
        return _overdue(job, attempt.failures)
    if attempt.disruption:
        counted = {"disruptions": job.status.disruptions + 1, "last_disruption": attempt.disruption}
        return _restart(job, launch, Problem("Disrupted", attempt.disruption.message), counted, now)
    if attempt.failures and attempt.has_come_to_rest:
        return _after_failure(job, attempt, now)
    if attempt.failures:
        stopping = launch.model_copy(update={"stop_time": launch.stop_time or now})
        why = observed.obstacle or Problem("StoppingHosts", attempt.failures[0].message)
        return _Step("Stopping", why, {"launch": stopping})

    if job.spec.suspend or launch.spec_digest != spec_digest(job) or launch.stop_time:
        changes = {"attempt": job.status.attempt + 1, "launch": None}
        if job.spec.suspend:
            return _Step("Suspended", _suspension(observed), changes)
        return _Step("Pending", _old_pods(observed), changes)
    if all(host.has_started for host in attempt.hosts):
        return _Step("Running", Finding("HostsRunning", "Every host has started"))
    why = observed.obstacle or why_waiting(job, attempt.hosts, observed.data_service, observed.reported)
    return _Step(_waiting_state(job), why)


def _between(job: TPUJob, observed: Observed, now: datetime) -> _Step:
    if job.spec.suspend:
        return _Step("Suspended", _suspension(observed), {"restart_time": None})
    if is_overdue(job, now):
        return _overdue(job)
    if observed.launched:
        why = Finding("WaitingForHosts", f"Attempt {job.status.attempt} is creating its pods")
        return _Step(_waiting_state(job), why, {"launch": observed.launched, "restart_time": None})
    if is_backing_off(job, now):
        (cause,) = (each for each in job.status.conditions if each.type == RUNNING)
        return _Step("Restarting", Problem(cause.reason, cause.message))
    return _Step(_waiting_state(job), observed.obstacle or _old_pods(observed))


def _after_failure(job: TPUJob, attempt: Attempt, now: datetime) -> _Step:
    fatal = [each for each in attempt.failures if each.exit_code in (job.spec.fatal_exit_codes or ())]
    culprit: Incident = (fatal or attempt.failures)[0]
    record = _record(job, attempt.failures[0], culprit)
    if fatal:
        return _Step("Failed", Problem("FatalExitCode", culprit.message), record)
    if job.status.restarts >= job.spec.max_restarts:
        message = f"No restarts are left (maxRestarts is {job.spec.max_restarts}). {culprit.message}"
        return _Step("Failed", Problem("HostFailed", message), record)
    counted = record | {"restarts": job.status.restarts + 1}
    return _restart(job, attempt.launch, Problem("HostFailed", culprit.message), counted, now)


def _restart(job: TPUJob, launch: Launch, cause: Problem, counted: dict[str, Any], now: datetime) -> _Step:
    seconds = next_backoff(job, launch, now)
    changes = {
        "attempt": job.status.attempt + 1,
        "launch": None,
        "backoff_seconds": seconds,
        "restart_time": now + timedelta(seconds=seconds),
    }
    why = Problem(cause.reason, f"Restarting after {seconds} s. {cause.message}")
    return _Step("Restarting", why, counted | changes, is_news=True)


def _overdue(job: TPUJob, failures: Sequence[Incident] = ()) -> _Step:
    message = f"The job was active for more than {job.spec.active_deadline_seconds} s"
    record = _record(job, failures[0], failures[0]) if failures else {}
    return _Step("Failed", Problem("DeadlineExceeded", message), record)


def _record(job: TPUJob, first: Incident, culprit: Incident) -> dict[str, Any]:
    return {"first_failure": job.status.first_failure or first, "last_failure": culprit}


def _suspension(observed: Observed) -> Finding:
    if all(map(is_finished, observed.pods)):
        return Finding("Suspended", "The job is suspended, and no pod runs")
    return Finding("Suspending", "The job is suspended, and its pods are ending")


def _old_pods(observed: Observed) -> Finding:
    # One on a node that has fallen silent stays until the node is deleted, so it helps to name it.
    running = sorted(name_of(pod) for pod in observed.pods if not is_finished(pod))
    example = f", such as {running[0]}," if running else ""
    return Finding("WaitingForOldPods", f"The pods of an earlier attempt{example} are not gone yet")


def _waiting_state(job: TPUJob) -> State:
    return "Restarting" if job.status.state == "Restarting" else "Pending"


def _description(job: TPUJob) -> dict[str, Any]:
    with suppress(ConfigError):  # the conditions report it
        gang = gang_of(job)
        resolver = gang.resolver
        return {
            "topology": shape_of(job).topology,
            "hosts": len(gang.hosts),
            "resolver": ResolverStatus(job_name=resolver.job_name, master=resolver.master),
        }
    return dict.fromkeys(("topology", "hosts", "resolver"))
