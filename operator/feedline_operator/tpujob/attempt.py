"""Judges the attempt under way from its Jobs and pods."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from datetime import datetime

from feedline_operator.api.kinds import Manifest
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.api.tpujob_status import Incident, Launch
from feedline_operator.objects.conditions import true_condition
from feedline_operator.objects.metadata import is_terminating, name_of
from feedline_operator.tpujob.blame import disruption_of, failures_of
from feedline_operator.tpujob.hosts import ATTEMPT_LABEL, COORDINATOR_SUFFIX, SPEC_ANNOTATION, spec_digest
from feedline_operator.tpujob.indexes import format_indexes, parse_indexes
from feedline_operator.tpujob.roster import Host, hosts_of


@dataclass(frozen=True, kw_only=True)
class Attempt:
    launch: Launch
    """With the hosts that have finished by now."""
    hosts: list[Host]
    is_done: bool
    """Whether every pod that runs the user's program has finished."""
    deleted_job: str | None
    disruption: Incident | None
    failures: list[Incident]

    @property
    def has_come_to_rest(self) -> bool:
        """Until then, a silent host may yet turn out to be lost, and to be why its peers have failed."""
        return not any(host.holds_a_node for host in self.hosts)


def current_jobs(job: TPUJob, batch_jobs: list[Manifest]) -> dict[str, Manifest]:
    """Those of the attempt that is being launched."""
    wanted = str(job.status.attempt), spec_digest(job)
    return {
        name_of(each): each
        for each in batch_jobs
        if (
            each["metadata"].get("labels", {}).get(ATTEMPT_LABEL),
            each["metadata"].get("annotations", {}).get(SPEC_ANNOTATION),
        )
        == wanted
    }


def unwitnessed_jobs(launch: Launch, jobs: Mapping[str, Manifest], pods: list[Manifest]) -> list[Manifest]:
    """Complete Jobs with a pod that went before it was seen to finish. It may have exited on SIGTERM."""
    return [
        batch_job
        for progress in launch.jobs
        if (batch_job := jobs.get(progress.name))
        and true_condition(batch_job, "Complete")
        and {host.index for host in hosts_of(batch_job, pods) if host.is_taken_away}
        - parse_indexes(progress.finished)
    ]


def assess(
    launch: Launch,
    number: int,
    jobs: Mapping[str, Manifest],
    pods: list[Manifest],
    undisturbed: Container[str],
    now: datetime,
) -> Attempt:
    """`undisturbed` names the unwitnessed Jobs that are known to have finished by themselves."""
    has_coordinator = any(each.name.endswith(COORDINATOR_SUFFIX) for each in launch.jobs)
    hosts, unfinished, progress, deleted, is_done = [], [], [], None, True
    for record in launch.jobs:
        batch_job = jobs.get(record.name)
        own = hosts_of(batch_job, pods) if batch_job else []
        finished = parse_indexes(record.finished)
        if record.name.endswith(COORDINATOR_SUFFIX) or not has_coordinator:
            finished |= {host.index for host in own if host.has_finished or record.name in undisturbed}
            is_done &= len(finished) == record.pods
        if len(finished) < record.pods and (batch_job is None or is_terminating(batch_job)):
            deleted = record.name
        hosts += own
        unfinished += [host for host in own if host.index not in finished]
        progress.append(record.model_copy(update={"finished": format_indexes(finished)}))

    disruptions = filter(None, (disruption_of(host, number, now) for host in unfinished))
    return Attempt(
        launch=launch.model_copy(update={"jobs": progress}),
        hosts=hosts,
        is_done=is_done,
        deleted_job=deleted,
        # One that gives its reason is the better witness.
        disruption=min(disruptions, key=lambda each: each.reason == "PodDeleted", default=None),
        failures=failures_of(unfinished, number, launch.stop_time or now),
    )
