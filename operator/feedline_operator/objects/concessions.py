"""Lays a user's pod template over ours, where the defaults that would break it give way."""

from feedline_operator.api.kinds import Manifest
from feedline_operator.objects.loose import list_at, value_at
from feedline_operator.objects.merge import merge


def customized(ours: Manifest, theirs: Manifest) -> Manifest:
    """`ours` has one container. Whatever `theirs` sets itself stays, even if it contradicts itself."""
    return merge(merge(ours, {"spec": _concessions(merge(ours, theirs)["spec"])}), theirs)


def _concessions(spec: Manifest) -> Manifest:
    concessions: Manifest = {}
    main = spec["containers"][0]
    parts = [spec, *spec["containers"], *list_at(spec, "initContainers")]
    if any(value_at(part, "securityContext", "runAsUser") == 0 for part in parts):
        concessions["securityContext"] = {"runAsNonRoot": None}
    if _is_privileged(main):
        concessions["containers"] = [
            {"name": main["name"], "securityContext": {"allowPrivilegeEscalation": None}}
        ]
    if spec.get("hostNetwork"):
        # The node's resolver knows neither the dispatcher nor the other hosts.
        concessions["dnsPolicy"] = "ClusterFirstWithHostNet"
    return concessions


def _is_privileged(container: Manifest) -> bool:
    added = list_at(container, "securityContext", "capabilities", "add")
    return bool(value_at(container, "securityContext", "privileged")) or "CAP_SYS_ADMIN" in added
