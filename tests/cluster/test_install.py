"""The chart, the plain manifests, and the operator's own pod."""

import os

import pytest
import yaml

from tests.cluster.kubectl import PATIENCE, ROOT, eventually, run
from tests.cluster.manifests import code, data_service

pytestmark = pytest.mark.cluster

OPERATOR = "deployment/feedline-operator"


def test_the_generated_files_are_current():
    assert run("hack/generate-manifests", "--check") == ""


def test_the_chart_passes_lint(system):
    assert "0 chart(s) failed" in system.helm("lint", "--strict", "charts/feedline")


def test_an_overlay_can_replace_every_image(system, tmp_path):
    images = [
        {"name": f"localhost/feedline-{name}", "newName": f"example.com/{name}", "newTag": "1"}
        for name in ("operator", "worker", "worker-gpu", "tensorflow")
    ]
    overlay = {"resources": [os.path.relpath(ROOT / "manifests", tmp_path)], "images": images}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))

    objects = {each["kind"]: each for each in yaml.safe_load_all(system("kustomize", tmp_path))}

    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "example.com/operator:1"
    assert container["env"][:3] == [
        {"name": "FEEDLINE_WORKER_IMAGE", "value": "example.com/worker:1"},
        {"name": "FEEDLINE_GPU_WORKER_IMAGE", "value": "example.com/worker-gpu:1"},
        {"name": "FEEDLINE_TENSORFLOW_IMAGE", "value": "example.com/tensorflow:1"},
    ]
    assert "CustomResourceDefinition" in objects


@pytest.mark.exclusive
def test_a_restarted_operator_writes_nothing_to_a_settled_service(kube, system):
    respelt = {"name": "worker", "resources": {"limits": {"cpu": 8}, "requests": {"cpu": 0.05}}}
    kube.apply(code(), data_service(template={"spec": {"containers": [respelt]}}))
    kube.wait_ready("data")
    settled = kube.get("dataservice/data")

    system("rollout", "restart", OPERATOR)
    system("rollout", "status", OPERATOR, f"--timeout={PATIENCE}s")
    # The first listing has queued `data` before this one exists.
    kube.apply(data_service("later", replicas=0))
    kube.wait_ready("later")

    written = [line.split()[-1] for line in system("logs", OPERATOR).splitlines() if " applied " in line]
    assert f"{kube.namespace}/later" in written
    assert not [name for name in written if name.startswith(f"{kube.namespace}/data")]
    assert kube.get("dataservice/data") == settled


@pytest.mark.exclusive
@pytest.mark.timeout(400)
def test_helm_uninstall_keeps_resources_and_plain_kubectl_installs_from_nothing(kube, system):
    kube.apply(code(), data_service(replicas=0))
    kube.wait_ready("data")
    system.helm("uninstall", "feedline", "--wait")
    eventually(lambda: not system.names("pods"), "the chart's pod to end")
    assert kube.get("dataservice/data")
    assert kube.get("deployment/data-dispatcher")
    system("delete", "--filename=manifests/crds")

    try:
        # The operator comes before its CRDs here, as it may under a GitOps tool.
        system("apply", "--filename=manifests/operator.yaml")
        eventually(
            lambda: system("get", "pods", "--field-selector=status.phase=Running"), "the operator's pod"
        )
        eventually(lambda: "CRD is not installed" in system("logs", OPERATOR), "the operator to wait")
        assert "readyReplicas" not in system.get(OPERATOR)["status"]

        system("apply", "--kustomize=manifests")
        system("rollout", "status", OPERATOR, f"--timeout={PATIENCE}s")
        assert system("exec", OPERATOR, "--", "id", "-u").strip() == "65532"
        kube("apply", "--filename=manifests/samples/dataservice.yaml")
        kube.wait_ready("squares")
    finally:
        system("delete", "--kustomize=manifests", "--ignore-not-found")
