"""Tells a finish from an exit with 0 in answer to SIGTERM, before a job is called a success.

A Job counts a pod as failed if it sees it deleted while it runs, but it looks only once a second. The kubelet
announces each running container that it kills, but events expire. What both may have missed is left in doubt.
"""

from collections.abc import Container, Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from feedline_operator.api.kinds import Manifest
from feedline_operator.api.tpujob_status import Incident
from feedline_operator.objects.metadata import name_of
from feedline_operator.tpujob.attempt import Attempt
from feedline_operator.tpujob.blame import disruption_of
from feedline_operator.tpujob.roster import Host

# No cluster drops its events this soon, and a Job's own may still be on its way.
_RECENT = timedelta(minutes=1)


def confirm(
    attempt: Attempt, number: int, killings: Iterable[Manifest], announced: Container[str], now: datetime
) -> Attempt:
    """For an attempt that seems done.

    `killings` are the kubelets' events about trainers. `announced` names the Jobs whose `Completed` event is
    still there, which shows that the events of that time have not expired.
    """
    killed = {
        event["involvedObject"]["name"].rpartition("-")[0]: event
        for event in killings
        if _time_of(event) > attempt.launch.time
    }
    unfinished = replace(attempt, is_done=False)
    for host in attempt.unseen:
        if host.name in killed:
            return replace(unfinished, disruption=disruption_of(host, number, now))

    doubts = [
        f"Host {host.name} may have finished or been interrupted: "
        + ("its Job was deleted" if host.has_lost_its_job else "its pod and its events are gone")
        for host in attempt.unseen
        if not _is_remembered(host, announced, now)
    ]
    end = max(filter(None, (host.end_time for host in attempt.hosts if not host.is_server)), default=None)
    for server in (host for host in attempt.hosts if host.is_server):
        if disruption := disruption_of(server, number, now):
            time = server.disruption_time or (
                _time_of(killed[server.name]) if server.name in killed else None
            )
            if time is None or end is None:
                doubts.append(f"Host {server.name} was lost, either before the coordinator exited or after")
            elif time <= end:
                return replace(unfinished, disruption=disruption)

    failures = [
        _failed_probe(host, killed[host.name], number)
        for host in attempt.hosts
        if host.name in killed and _was_killed_by_its_probe(host, killed[host.name])
    ]
    if failures:
        return replace(unfinished, disruption=None, failures=sorted(failures, key=lambda each: each.time))
    return replace(unfinished, doubt=doubts[0]) if doubts else attempt


def _is_remembered(host: Host, announced: Container[str], now: datetime) -> bool:
    """Whether there would still be an event, had it been killed."""
    if host.pod is not None:
        return True
    if host.has_lost_its_job:
        return False
    return name_of(host.batch_job) in announced or host.end_time is None or now - host.end_time < _RECENT


def _was_killed_by_its_probe(host: Host, killing: Manifest) -> bool:
    """The event gives no cause, but nobody else has asked this pod to end."""
    trainer = host.batch_job["spec"]["template"]["spec"]["containers"][0]
    return (
        not host.is_server
        and ("livenessProbe" in trainer or "startupProbe" in trainer)
        and (host.pod is None or name_of(host.pod) == killing["involvedObject"]["name"])
    )


def _failed_probe(host: Host, killing: Manifest, number: int) -> Incident:
    return Incident(
        attempt=number,
        host=host.name,
        pod=killing["involvedObject"]["name"],
        container=host.trainer,
        exit_code=0,
        reason="ProbeFailed",
        message=f"Host {host.name} exited with code 0 only when its probe had it killed",
        time=_time_of(killing),
    )


def _time_of(event: Manifest) -> datetime:
    return datetime.fromisoformat(event.get("firstTimestamp") or event["metadata"]["creationTimestamp"])
