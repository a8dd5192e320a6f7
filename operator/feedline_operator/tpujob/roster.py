"""Matches a Job's pods with its hosts, and notices the pods that are no more."""

from dataclasses import dataclass

from feedline_operator.api.kinds import GROUP, Manifest
from feedline_operator.objects.conditions import true_condition
from feedline_operator.objects.diagnosis import container_statuses, is_finished, phase_of
from feedline_operator.objects.metadata import is_owned_by, is_terminating, name_of
from feedline_operator.tpujob.hosts import INDEX_ANNOTATION
from feedline_operator.tpujob.indexes import parse_indexes

STOPPED_ANNOTATION = f"{GROUP}/stopped"
STOP_DEADLINE = 1
"""The `activeDeadlineSeconds` by which the operator ends a pod, so that its log stays."""


@dataclass(frozen=True)
class Host:
    """One index of a Job."""

    batch_job: Manifest
    index: int
    pod: Manifest | None
    had_pod: bool

    @property
    def name(self) -> str:
        return f"{name_of(self.batch_job)}-{self.index}"

    @property
    def trainer(self) -> str:
        return str(self.batch_job["spec"]["template"]["spec"]["containers"][0]["name"])

    @property
    def is_taken_away(self) -> bool:
        """The operator deletes no pod of an attempt under way, so this is a disruption."""
        if self.pod is None:
            return self.had_pod
        return is_terminating(self.pod) or true_condition(self.pod, "DisruptionTarget") is not None

    @property
    def was_stopped(self) -> bool:
        """Whether the operator told it to stop before it had been seen to exit."""
        return self.pod is not None and STOPPED_ANNOTATION in self.pod["metadata"].get("annotations", {})

    @property
    def holds_a_node(self) -> bool:
        return self.pod is not None and "nodeName" in self.pod["spec"] and not is_finished(self.pod)

    @property
    def awaits_a_node(self) -> bool:
        if self.pod is None:
            return not self.had_pod
        return "nodeName" not in self.pod["spec"] and not is_finished(self.pod)

    @property
    def has_started(self) -> bool:
        return self.had_pod if self.pod is None else phase_of(self.pod) != "Pending"

    @property
    def is_ready(self) -> bool:
        return self.pod is not None and true_condition(self.pod, "Ready") is not None

    @property
    def exits(self) -> dict[str, Manifest]:
        """How its trainer and its init containers ended. A sidecar's end means nothing."""
        if self.pod is None:
            return {}
        initial = self.pod["spec"].get("initContainers", ())
        names = {self.trainer} | {each["name"] for each in initial if each.get("restartPolicy") != "Always"}
        return {
            each["name"]: ended
            for each in container_statuses(self.pod)
            if each["name"] in names and (ended := each.get("state", {}).get("terminated"))
        }

    @property
    def has_finished(self) -> bool:
        """Whether its trainer is seen to have exited with 0 of its own accord."""
        if self.pod is None or self.is_taken_away or self.was_stopped:
            return False
        if phase_of(self.pod) == "Succeeded":
            return True
        # A container that a webhook added may run for ever. With none running, the phase is about to tell.
        others = self.pod.get("status", {}).get("containerStatuses", ())
        lingers = any("running" in each.get("state", {}) for each in others)
        return lingers and self.exits.get(self.trainer, {}).get("exitCode") == 0


def hosts_of(batch_job: Manifest, pods: list[Manifest]) -> list[Host]:
    """`pods` must have been read after `batch_job`, so that a pod that it counts and they lack is gone."""
    own = {
        int(pod["metadata"]["annotations"][INDEX_ANNOTATION]): pod
        for pod in sorted(pods, key=is_terminating)
        if is_owned_by(pod, batch_job["metadata"]["uid"])
    }
    status, size = batch_job.get("status", {}), batch_job["spec"]["completions"]
    counted = parse_indexes(status.get("completedIndexes", "")) | parse_indexes(
        status.get("failedIndexes", "")
    )
    all_created = len(counted) + status.get("active", 0) >= size
    return [
        Host(batch_job, index, own.get(index), all_created or index in counted or index in own)
        for index in range(size)
    ]
