"""GPU workers on a node that only claims to have GPUs."""

import pytest

from tests.cluster.manifests import WORKER_IMAGE, code, data_service, workers_of

pytestmark = pytest.mark.cluster

GPU = "nvidia.com/gpu"
ON_A_GPU = """
import numpy as np
import feedline as fl

def train():
    return fl.source(np.zeros((8, 2))).batch(4).to("cuda")
"""


@pytest.fixture
def advertise_gpus(system):
    """Gives a node two GPUs until the test ends, and returns its name."""
    node = next(each["metadata"]["name"] for each in system.list("nodes") if not each["spec"].get("taints"))

    def set_gpus(count):
        status = {"capacity": {GPU: count}, "allocatable": {GPU: count}}
        system.patch(f"node/{node}", {"status": status}, "--subresource=status")

    def advertise():
        set_gpus("2")
        return node

    yield advertise
    set_gpus(None)


def test_gpu_workers_wait_for_a_gpu_node_and_report_what_their_image_lacks(advertise_gpus, kube):
    # The GPU image is too large to load for a test, and this one has no CuPy.
    template = {"spec": {"containers": [{"name": "worker", "resources": {"limits": {"memory": "1Gi"}}}]}}
    kube.apply(code(ON_A_GPU), data_service(gpus=2, template=template, image=WORKER_IMAGE))
    kube.wait_for("dataservice/data", "Ready", "Unschedulable", saying=f"Insufficient {GPU}")

    node = advertise_gpus()

    crash = kube.wait_for("dataservice/data", "Ready", "Crashing", saying="CuPy is not installed")
    assert crash["status"] == "False"
    (spec,) = (pod["spec"] for pod in kube.list("pods", workers_of()))
    assert spec["nodeName"] == node
    assert spec["containers"][0]["resources"]["limits"] == {"memory": "1Gi", GPU: "2"}
    assert {"key": GPU, "operator": "Exists"} in spec["tolerations"]


def test_the_workers_alone_get_the_charts_gpu_image(kube):
    kube.apply(code(ON_A_GPU), data_service(gpus=1, replicas=0))
    kube.wait_ready("data")

    images = {
        each["metadata"]["name"]: each["spec"]["template"]["spec"]["containers"][0]["image"]
        for each in kube.list("deployments")
    }
    assert images == {"data-dispatcher": WORKER_IMAGE, "data-workers": "localhost/feedline-worker-gpu:dev"}
