"""Says which host made a Job fail, and how."""

from feedline_operator.api.kinds import Manifest
from feedline_operator.objects.diagnosis import container_statuses, describe_exit, phase_of
from feedline_operator.objects.metadata import is_terminating, name_of


def explain_failure(failure: Manifest, pods: list[Manifest]) -> str:
    """`failure` is the Job's condition."""
    return (
        _first_exit(pods)
        or _turned_away(pods)
        or f"A host's pod was deleted or evicted, or its node was lost ({failure.get('reason')})"
    )


def _first_exit(pods: list[Manifest]) -> str | None:
    """The earliest failure, since the peers of a failed host soon fail too."""
    exits = [
        (ended.get("finishedAt") or "", is_terminating(pod), describe_exit(pod, container["name"], ended))
        for pod in pods
        for container in container_statuses(pod)
        if container["name"] not in _sidecars(pod)
        and (ended := container.get("state", {}).get("terminated"))
        and ended["exitCode"] != 0
    ]
    return min(exits)[-1] if exits else None


def _sidecars(pod: Manifest) -> set[str]:
    """The kubelet kills these when the trainer exits, and their exit fails no pod."""
    containers = pod.get("spec", {}).get("initContainers", ())
    return {each["name"] for each in containers if each.get("restartPolicy") == "Always"}


def _turned_away(pods: list[Manifest]) -> str | None:
    for pod in pods:
        if phase_of(pod) == "Failed":
            return f"Pod {name_of(pod)} failed: {pod['status'].get('message', 'the kubelet gave no reason')}"
    return None
