import json

import pytest

from tests.cluster.kubectl import eventually
from tests.cluster.manifests import code, data_service, tpu_job

pytestmark = pytest.mark.cluster

OWNED = "feedline.dev/tpu-job=job"
SLEEP = "import time; time.sleep(600)"

# Like a trainer that saves a checkpoint when it is preempted.
EXIT_CLEANLY = """
import os, signal, time

signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
print("training", flush=True)
time.sleep(600)
"""

# Each host greets the first one by its name in TPU_WORKER_HOSTNAMES, and prints its own environment.
MEET = """
import json, os, socket, time

hosts = os.environ["TPU_WORKER_HOSTNAMES"].split(",")
port = int(os.environ["JAX_COORDINATOR_PORT"])
if os.environ["TPU_WORKER_ID"] == "0":
    socket.create_server(("", port)).accept()
else:
    while True:
        try:
            socket.create_connection((hosts[0], port), timeout=2)
            break
        except OSError:
            time.sleep(0.2)
print(json.dumps({**os.environ, "uid": os.getuid(), "hostname": socket.gethostname()}))
"""


def host_log(kube, index):
    return kube("logs", f"--selector={OWNED},batch.kubernetes.io/job-completion-index={index}", "--tail=-1")


def test_hosts_find_each_other_and_a_finished_job_never_runs_again(kube):
    # The two kinds may share a name.
    kube.apply(tpu_job(MEET, dataService="job", jobName="learner"))
    kube.wait_for("tpujob/job", "Running", "DataServiceNotFound")
    assert not kube.names("jobs")
    kube.apply(code(), data_service("job", replicas=0))

    assert kube.wait_for("tpujob/job", "Succeeded", "Completed")["status"] == "True"
    for index in range(2):
        seen = json.loads(host_log(kube, index))
        assert (seen["FEEDLINE_RANK"], seen["FEEDLINE_WORLD_SIZE"]) == (str(index), "2")
        assert seen["FEEDLINE_SERVICE"] == kube.get("dataservice/job")["status"]["address"]
        assert (seen["uid"], seen["hostname"]) == (65532, f"job-0-{index}")
    status = kube.get("tpujob/job")["status"]
    assert status["resolver"] == {"jobName": "learner", "master": "grpc://job-0-0.job-hosts:8482"}
    assert kube("get", "tpujobs", "--no-headers").split()[:6] == [
        "job",
        "Succeeded",
        "Completed",
        "v5e",
        "2x4",
        "2",
    ]

    kube("delete", "job/job-0", "--cascade=foreground")
    # By the end of a later job, the operator has long since seen the deletion.
    kube.apply(tpu_job(name="later", topology="1x1", sidecar=True))
    kube.wait_for("tpujob/later", "Succeeded", "Completed")
    assert not kube.names("jobs,pods", OWNED)
    assert kube.get("tpujob/job")["status"] == status


def test_one_failed_host_fails_the_job_and_stops_its_peer(kube):
    script = f"import os, sys\nif os.environ['FEEDLINE_RANK'] == '1': sys.exit('loss is NaN')\n{SLEEP}"
    kube.apply(tpu_job(script, sidecar=True))

    failed = kube.wait_for("tpujob/job", "Failed", "HostFailed")
    assert "pod job-0-1-" in failed["message"]
    assert "exited with code 1: loss is NaN" in failed["message"]
    assert kube.condition("tpujob/job", "Running")["status"] == "False"
    eventually(lambda: len(kube.names("pods", OWNED)) == 1, "the other host to be stopped")
    assert host_log(kube, 1) == "loss is NaN\n"
    assert ("Warning", "HostFailed") in kube.events("TPUJob")


def test_a_deleted_host_fails_the_job_even_if_it_exits_with_0(kube):
    kube.apply(tpu_job(EXIT_CLEANLY, grace=30))
    kube.wait_for("tpujob/job", "Running", "HostsRunning")
    eventually(lambda: host_log(kube, 0) == host_log(kube, 1) == "training\n", "the signal handlers")

    kube("delete", min(kube.names("pods", OWNED)), "--wait=false")

    kube.wait_for("tpujob/job", "Failed", "HostFailed", saying="deleted")
    eventually(lambda: not kube.names("pods", OWNED), "the other host to be stopped")


def test_a_deleted_service_comes_back_and_a_deleted_job_does_not(kube):
    kube.apply(tpu_job(SLEEP))
    assert kube.wait_for("tpujob/job", "Running", "HostsRunning")["status"] == "True"
    assert kube.get("tpujob/job")["status"]["jobUid"] == kube.get("job/job-0")["metadata"]["uid"]

    kube("delete", "service/job-hosts")
    eventually(lambda: kube.get("service/job-hosts"), "the Service to come back")

    kube("delete", "job/job-0")
    kube.wait_for("tpujob/job", "Failed", "JobDeleted")
    assert not kube.names("jobs")

    kube("delete", "tpujob/job")
    eventually(lambda: not kube.names("jobs,services,pods", OWNED), "the children to be collected")


def test_a_real_job_waits_for_tpu_nodes(kube):
    kube.apply(tpu_job(rehearsal=False, topology="4x4"))

    kube.wait_for("tpujob/job", "Running", "Unschedulable", saying="node affinity/selector")
    eventually(lambda: len(kube.names("pods", OWNED)) == 4, "a pod for each host")
    for pod in kube.list("pods", OWNED):
        assert pod["spec"]["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == "4x4"
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"google.com/tpu": "4"}


def test_a_quota_that_refuses_a_host_shows_in_the_conditions(kube):
    kube("create", "quota", "small", "--hard=pods=1")
    kube.apply(tpu_job(SLEEP))
    kube.wait_for("tpujob/job", "Running", "PodsRefused", saying="quota: small")


def test_a_misspelt_template_shows_in_the_conditions(kube):
    job = tpu_job()
    job["spec"]["template"]["spec"]["restart_policy"] = "OnFailure"
    kube.apply(job)
    kube.wait_for("tpujob/job", "Running", "Rejected", saying="restart_policy")
