import pytest

from feedline_operator.objects.concessions import customized
from feedline_operator.objects.merge import merge
from feedline_operator.objects.pods import base_template

OURS = base_template({"name": "main"})
ROOT = {"securityContext": {"runAsUser": 0}}


def spec_with(**theirs):
    return customized(OURS, {"spec": theirs})["spec"]


@pytest.mark.parametrize(
    "theirs",
    [
        ROOT,
        {"containers": [{"name": "main", **ROOT}]},
        {"containers": [{"name": "sidecar", **ROOT}]},
        {"initContainers": [{"name": "chown", **ROOT}]},
    ],
)
def test_root_may_run_where_it_is_asked_for(theirs):
    assert "runAsNonRoot" not in spec_with(**theirs)["securityContext"]


@pytest.mark.parametrize("context", [{"privileged": True}, {"capabilities": {"add": ["CAP_SYS_ADMIN"]}}])
def test_a_privileged_container_may_escalate(context):
    (container,) = spec_with(containers=[{"name": "main", "securityContext": context}])["containers"]
    assert "allowPrivilegeEscalation" not in container["securityContext"]


def test_the_host_network_keeps_the_clusters_dns():
    assert spec_with(hostNetwork=True)["dnsPolicy"] == "ClusterFirstWithHostNet"


@pytest.mark.parametrize(
    "theirs",
    [
        {"securityContext": {"runAsUser": 1000}},
        {"securityContext": {"runAsUser": 0, "runAsNonRoot": True}},
        {"hostNetwork": True, "dnsPolicy": "Default"},
        {"securityContext": "malformed", "initContainers": 3},
    ],
)
def test_nothing_else_gives_way(theirs):
    assert spec_with(**theirs) == merge(OURS["spec"], theirs)


def test_volumes_belong_to_the_pods_group():
    context = spec_with()["securityContext"]
    assert (context["fsGroup"], context["fsGroupChangePolicy"]) == (context["runAsGroup"], "OnRootMismatch")
