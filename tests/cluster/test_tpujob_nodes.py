"""Jobs that are no rehearsal, before the real scheduler, on nodes that claim to have TPUs."""

from collections import defaultdict

import pytest

from tests.cluster.gangs import PUPPET, Gang
from tests.cluster.kubectl import eventually
from tests.cluster.manifests import reader_pod, tpu_job

pytestmark = pytest.mark.cluster

CHIPS = "google.com/tpu"
POOL = "cloud.google.com/gke-nodepool"


def tpu_labels(accelerator, topology, pool):
    return {
        "cloud.google.com/gke-tpu-accelerator": accelerator,
        "cloud.google.com/gke-tpu-topology": topology,
        POOL: pool,
    }


@pytest.fixture
def equip_a_node(kube):
    """Gives a real node the labels and the chips of a whole v6e slice of two hosts."""
    node = next(
        f"node/{each['metadata']['name']}" for each in kube.list("nodes") if not each["spec"].get("taints")
    )
    labels = tpu_labels("tpu-v6e-slice", "2x4", "real")

    def equip():
        kube.patch(
            node, {"status": {"capacity": {CHIPS: "8"}, "allocatable": {CHIPS: "8"}}}, "--subresource=status"
        )
        kube.patch(node, {"metadata": {"labels": labels}})

    yield equip
    kube.patch(node, {"metadata": {"labels": dict.fromkeys(labels)}})
    kube.patch(
        node, {"status": {"capacity": {CHIPS: None}, "allocatable": {CHIPS: None}}}, "--subresource=status"
    )


@pytest.fixture
def urgent(kube):
    kube("create", "priorityclass", kube.namespace, "--value=1000")
    yield kube.namespace
    kube("delete", "priorityclass", kube.namespace)


@pytest.fixture
def add_pool(kube):
    """Adds two v4 nodes with no machine behind them. Their taint keeps other tests' pods away."""
    ours = {"feedline.dev/test": kube.namespace}
    room = {"cpu": "8", "memory": "8Gi", "pods": "8", CHIPS: "4"}

    def add(pool):
        nodes = [
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {
                    "name": f"{kube.namespace}-{pool}-{index}",
                    "labels": tpu_labels("tpu-v4-podslice", "2x2x2", f"{kube.namespace}-{pool}") | ours,
                },
                "spec": {"taints": [{"key": CHIPS, "value": "present", "effect": "NoSchedule"}]},
                "status": {"capacity": room, "allocatable": room},
            }
            for index in range(2)
        ]
        kube.apply(*nodes)

    yield add
    kube("delete", "tpujobs", "--all")
    kube("delete", "pods", "--all", "--force")
    kube("delete", "nodes", f"--selector=feedline.dev/test={kube.namespace}")


def test_a_job_waits_for_its_nodes_and_outlives_a_preemption(kube, equip_a_node, urgent):
    kube.apply(
        tpu_job(PUPPET, accelerator="v6e-8", topology=None, rehearsal=False, maxRestarts=0, backoffSeconds=0)
    )
    gang = Gang(kube)
    gang.wait_for("Unschedulable", saying="tpu-v6e-slice nodes of topology 2x4")

    equip_a_node()
    for index, environment in enumerate(gang.puppets(0)):
        assert environment["TPU_WORKER_ID"] == str(index)
        assert environment["TPU_WORKER_HOSTNAMES"] == "job-0-0.job-hosts,job-0-1.job-hosts"
        assert "JAX_PLATFORMS" not in environment

    rival = reader_pod("", "sleep", "600")
    del rival["spec"]["volumes"], rival["spec"]["containers"][0]["volumeMounts"]
    rival["spec"]["priorityClassName"] = urgent
    rival["spec"]["containers"][0]["resources"] = {"limits": {CHIPS: "4"}}
    kube.apply(rival)
    gang.wait_for("Unschedulable", saying=f"Insufficient {CHIPS}")
    assert gang.status["lastDisruption"]["reason"] == "PreemptionByScheduler"

    kube("delete", "pod/reader")
    gang.puppets(1)
    assert gang.counts == (1, 0, 1)


@pytest.mark.timeout(300)
def test_each_slice_has_a_pool_to_itself_and_lost_nodes_are_replaced(kube, add_pool):
    def pools_of_slices(attempt):
        def bound():
            pods = gang.pods(attempt).values()
            return len(pods) == 4 and all("nodeName" in pod["spec"] for pod in pods) and pods

        pools = defaultdict(set)
        for pod in eventually(bound, f"the pods of attempt {attempt} to have nodes"):
            pools[pod["metadata"]["labels"]["feedline.dev/slice"]].add(pod["spec"]["nodeName"].split("-")[-2])
        return sorted(map(sorted, pools.values()))

    job = tpu_job(
        accelerator="v4-16", topology=None, slices=2, rehearsal=False, maxRestarts=0, backoffSeconds=0
    )
    # No kubelet reports these nodes ready.
    states = ("not-ready", "unreachable")
    job["spec"]["template"]["spec"]["tolerations"] = [
        {"key": f"node.kubernetes.io/{state}", "operator": "Exists"} for state in states
    ]
    for pool in "abcd":
        add_pool(pool)
    kube.apply(job)
    gang = Gang(kube)
    (one,), (other,) = pools_of_slices(0)
    assert one != other
    ranks = {host: pod["metadata"]["annotations"]["feedline.dev/rank"] for host, pod in gang.pods().items()}
    assert ranks == {"job-0-0": "0", "job-0-1": "1", "job-1-0": "2", "job-1-1": "3"}

    # The pods of such a node are given up within 20 s, and those of a deleted one only after a minute.
    lost = [pod["spec"]["nodeName"] for pod in gang.pods().values()]
    kube("taint", "nodes", *lost, "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute")
    gang.wait_for_state("Restarting", attempt=1)
    assert pools_of_slices(1) == [[pool] for pool in "abcd" if pool not in (one, other)]
    assert gang.counts == (1, 0, 1)
