"""Judges the attempt under way from its Jobs and pods."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from feedline_operator.api.kinds import Manifest
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.api.tpujob_status import Incident, Launch
from feedline_operator.objects.metadata import name_of
from feedline_operator.tpujob.blame import disruption_of, failures_of
from feedline_operator.tpujob.hosts import ATTEMPT_LABEL, SPEC_ANNOTATION, spec_digest
from feedline_operator.tpujob.indexes import format_indexes, parse_indexes
from feedline_operator.tpujob.roster import Host


@dataclass(frozen=True, kw_only=True)
class Attempt:
    launch: Launch
    """With the hosts that have finished by now."""
    hosts: list[Host]
    is_done: bool
    """Whether every pod that runs the user's program has finished, or may have until `confirm` rules."""
    unseen: list[Host]
    """The hosts that may have finished, but were taken away before they were seen to."""
    disruption: Incident | None
    failures: list[Incident]
    doubt: str | None = None
    """Why nobody can tell whether it has finished."""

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


def assess(launch: Launch, number: int, rosters: Mapping[str, list[Host]], now: datetime) -> Attempt:
    """`rosters` has the hosts of each of the launch's Jobs."""
    unfinished, progress = [], []
    for record in launch.jobs:
        own = rosters[record.name]
        finished = parse_indexes(record.finished)
        finished |= {host.index for host in own if host.has_finished and not host.is_server}
        unfinished += [host for host in own if host.index not in finished]
        progress.append(record.model_copy(update={"finished": format_indexes(finished)}))

    trainers = [host for host in unfinished if not host.is_server]
    disruptions = filter(None, (disruption_of(host, number, now) for host in unfinished))
    return Attempt(
        launch=launch.model_copy(update={"jobs": progress}),
        hosts=[host for own in rosters.values() for host in own],
        is_done=all(host.may_have_finished for host in trainers),
        unseen=[host for host in trainers if host.may_have_finished],
        # One that gives its reason is the better witness.
        disruption=min(disruptions, key=lambda each: each.reason == "PodDeleted", default=None),
        failures=failures_of(unfinished, number, launch.stop_time or now),
    )
