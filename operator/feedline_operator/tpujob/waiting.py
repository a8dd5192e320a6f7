"""Says why the hosts have not all started."""

from feedline_operator.api.kinds import Manifest
from feedline_operator.api.tpujob import TPUJob
from feedline_operator.objects.conditions import Finding, Problem, true_condition
from feedline_operator.objects.diagnosis import diagnose
from feedline_operator.objects.loose import map_at
from feedline_operator.objects.metadata import name_of
from feedline_operator.tpujob.placement import ACCELERATOR_LABEL, TOPOLOGY_LABEL
from feedline_operator.tpujob.roster import Host


def missing_data_service(job: TPUJob) -> Problem:
    return Problem("DataServiceNotFound", f"DataService {job.spec.data_service} does not exist")


def why_waiting(
    job: TPUJob, hosts: list[Host], data_service: Manifest | None, reported: Problem | None
) -> Finding:
    started = sum(host.has_started for host in hosts)
    return (
        _held_job(hosts)
        or reported
        or _pod_problem([host.pod for host in hosts if host.pod])
        or _data_service_problem(job, data_service)
        or Finding("WaitingForHosts", f"{started} of {len(hosts)} pods have started")
    )


def _held_job(hosts: list[Host]) -> Problem | None:
    for host in hosts:
        if host.batch_job["spec"].get("suspend"):
            message = (
                f"Job {name_of(host.batch_job)} was suspended by something else, such as a default queue"
            )
            return Problem("JobSuspended", message)
    return None


def _pod_problem(pods: list[Manifest]) -> Problem | None:
    for pod in pods:
        problem = diagnose([pod])
        if problem is None:
            continue
        selector = map_at(pod, "spec", "nodeSelector")
        if problem.reason != "Unschedulable" or TOPOLOGY_LABEL not in selector:
            return problem
        nodes = f"{selector.get(ACCELERATOR_LABEL)} nodes of topology {selector[TOPOLOGY_LABEL]}"
        return Problem(problem.reason, f"Each slice needs free {nodes}. {problem.message}")
    return None


def _data_service_problem(job: TPUJob, data_service: Manifest | None) -> Finding | None:
    if job.spec.data_service is None:
        return None
    if data_service is None:
        return missing_data_service(job)
    if true_condition(data_service, "Ready"):
        return None
    conditions = data_service.get("status", {}).get("conditions", ())
    detail = next((f": {each['message']}" for each in conditions if each["type"] == "Ready"), "")
    return Finding("WaitingForDataService", f"DataService {job.spec.data_service} is not ready{detail}")
