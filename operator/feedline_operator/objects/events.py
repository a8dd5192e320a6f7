"""Kubernetes Events."""

from datetime import datetime

from feedline_operator.api.base import Resource
from feedline_operator.api.kinds import EVENT, Manifest
from feedline_operator.objects.conditions import Finding, Problem
from feedline_operator.objects.metadata import MANAGER, reference_to

_MAX_MESSAGE_LENGTH = 1024


def build_event(resource: Resource, finding: Finding, now: datetime) -> Manifest:
    namespace, name = resource.key
    return {
        "apiVersion": EVENT.api_version,
        "kind": EVENT.name,
        "metadata": {"generateName": f"{name}-", "namespace": namespace},
        "involvedObject": reference_to(resource) | {"namespace": namespace},
        "type": "Warning" if isinstance(finding, Problem) else "Normal",
        "reason": finding.reason,
        "message": finding.message[:_MAX_MESSAGE_LENGTH],
        "source": {"component": MANAGER},
        "firstTimestamp": now.isoformat(),
        "lastTimestamp": now.isoformat(),
        "count": 1,
    }
