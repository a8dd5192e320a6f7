import json
import subprocess

import pytest

from tests.cluster.kubectl import PATIENCE, eventually
from tests.cluster.manifests import PROGRAMS, code, data_service, reader_pod, workers_of

pytestmark = pytest.mark.cluster

CHILDREN = "deployments,services,configmaps"
OWNED = "feedline.dev/data-service=data"
VERSIONED = "import feedline as fl\ndef train(): return fl.source([{!r}]).batch(1)"


def start_reader_pod(kube):
    """An idle pod that is not the operator's, with the address of `data` and the test's pipelines."""
    address = kube.get("dataservice/data")["status"]["address"]
    kube.apply(reader_pod(address, "sleep", "infinity"))
    kube("wait", "pod/reader", "--for=condition=Ready", f"--timeout={PATIENCE}s")


def first_record(kube, pipeline="train"):
    script = (
        "import feedline as fl\n"
        f"with fl.Loader({pipeline!r}, service='data:5050', timeout=60) as loader:\n"
        "    print(next(iter(loader))[0])"
    )
    return kube("exec", "deployment/data-dispatcher", "--", "python", "-c", script).strip()


def registered_workers(kube, address="data:5050"):
    status = kube("exec", "deployment/data-dispatcher", "--", "feedline", "status", address, "--json")
    return json.loads(status)["workers"]


def test_a_service_becomes_ready_and_scales(kube):
    kube.apply(code(), data_service())
    kube("wait", "dataservice/data", "--for=condition=Ready", f"--timeout={PATIENCE}s")

    status = kube.get("dataservice/data")["status"]
    assert status["address"] == f"data.{kube.namespace}.svc:5050"
    assert status["readyWorkers"] == 1
    assert kube.names("services") == {"service/data", "service/data-profiler", "service/data-workers"}
    assert len(registered_workers(kube, status["profilerAddress"])) == 1
    assert kube("get", "dataservices", "--no-headers").split()[:5] == ["data", "True", "Serving", "1", "1"]
    eventually(lambda: ("Normal", "Serving") in kube.events("DataService"), "an event")
    for deployment in ("data-dispatcher", "data-workers"):
        assert kube("exec", f"deployment/{deployment}", "--", "id", "-u").strip() == "65532"

    for replicas in (2, 0):
        kube("scale", "dataservice/data", f"--replicas={replicas}")
        kube.wait_ready("data")
        assert kube.get("dataservice/data")["status"]["readyWorkers"] == replicas
        eventually(lambda n=replicas: len(registered_workers(kube)) == n, f"{replicas} registered workers")
        scale = json.loads(kube("get", "dataservice/data", "--subresource=scale", "--output=json"))
        assert scale["status"] == {"replicas": replicas, "selector": workers_of()}


def test_a_reader_gets_the_in_process_bytes_while_every_worker_pod_is_replaced(kube):
    kube.apply(code(), data_service(replicas=2))
    kube.wait_ready("data")
    start_reader_pod(kube)

    command = kube.command(
        "exec", "--stdin", "reader", "--", "python", "-c", (PROGRAMS / "compare.py").read_text()
    )
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:
        try:
            assert reader.stdout.readline() == "epoch 1 is identical\n"
            drained, killed = kube.names("pods", workers_of())
            kube("delete", drained)
            kube("delete", killed, "--now")
            assert reader.poll() is None
            rest, _ = reader.communicate(timeout=PATIENCE)
        finally:
            reader.kill()

    assert reader.returncode == 0
    assert "epoch 2 is identical" in rest


def test_a_code_edit_rolls_out_and_a_broken_one_takes_nothing_down(kube):
    kube.apply(code(VERSIONED.format("first")), data_service())
    kube.wait_ready("data")
    dispatcher = kube.names("pods", f"{OWNED},app.kubernetes.io/component=dispatcher")
    first_copy = kube.names("configmaps", OWNED)

    kube.apply(code("import no_such_library"))
    kube.wait_for("dataservice/data", "Ready", "Crashing", saying="No module named 'no_such_library'")
    eventually(lambda: ("Warning", "Crashing") in kube.events("DataService"), "a warning")
    assert first_record(kube) == "first"
    assert first_copy < kube.names("configmaps", OWNED)

    kube.apply(code(VERSIONED.format("second")))
    kube.wait_ready("data")
    eventually(lambda: len(kube.names("pods", workers_of())) == 1, "the old workers to end")
    assert first_record(kube) == "second"
    (copy,) = kube.list("configmaps", OWNED)
    assert copy["immutable"]
    assert dispatcher < kube.names("pods")


def test_templates_and_args_reach_the_pods_as_written(kube):
    text = "$(POD_IP) $$ 'é\" {{x}} 😀"
    # YAML refuses or folds the last three unless they are escaped.
    greeting = "hello 😀 \\ud83d \x7f\x85\u2028"
    template = {
        "metadata": {"labels": {"team": "vision", "app.kubernetes.io/component": "mine"}},
        "spec": {"containers": [{"name": "worker", "env": [{"name": "GREETING", "value": greeting}]}]},
    }
    kube.apply(
        code((PROGRAMS / "pipelines.py").read_text() + "# 😀"),
        data_service(
            template=template,
            dispatcher={"template": {"metadata": {"labels": {"team": "platform"}}}},
            pipelines=[{"name": "echo", "entrypoint": "pipelines:echo", "args": {"text": text}}],
        ),
    )
    kube.wait_ready("data")

    assert first_record(kube, "echo") == text
    (worker,) = kube.names("pods", f"{workers_of()},team=vision")
    assert kube("exec", worker, "--", "printenv", "GREETING") == f"{greeting}\n"
    assert len(kube.names("pods", "app.kubernetes.io/component=dispatcher,team=platform")) == 1


def test_each_obstacle_shows_in_the_ready_condition(kube):
    def expect(reason, saying, **worker):
        kube.apply(data_service(template={"spec": {"containers": [{"name": "worker", **worker}]}}))
        assert kube.wait_for("dataservice/data", "Ready", reason, saying)["status"] == "False"

    expect("CodeNotFound", "ConfigMap code does not exist")
    kube.apply(code("def evaluate(): pass"))
    expect("Crashing", "train")
    expect("Rejected", "imgae", imgae="misspelt")
    expect("Unschedulable", "Insufficient cpu", resources={"requests": {"cpu": "4000"}})
    expect("ImagePullFailed", "localhost/absent:1", image="localhost/absent:1", imagePullPolicy="Never")
    # Only the namespace's policy stands in its way: the Deployment is valid.
    expect("PodsRefused", "violates PodSecurity", securityContext={"runAsUser": 0, "privileged": True})


def test_children_come_back_and_go_with_their_owner(kube):
    kube.apply(code(), data_service(replicas=0))
    kube.wait_ready("data")
    children = kube.names(CHILDREN, OWNED)
    assert len(children) == 6

    kube("delete", *children)
    eventually(lambda: kube.names(CHILDREN, OWNED) == children, "deleted children to come back")

    kube.patch("service/data", {"spec": {"selector": {"app.kubernetes.io/component": "other"}}})
    kube("label", "service/data-profiler", "feedline.dev/data-service-", "app.kubernetes.io/managed-by-")
    kube("scale", "deployment/data-dispatcher", "--replicas=0")
    kube.patch("service/data-workers", {"spec": {"selector": {"added": "by-hand"}}})
    kube("rollout", "pause", "deployment/data-workers")
    eventually(
        lambda: (
            kube.get("service/data")["spec"]["selector"]["app.kubernetes.io/component"] == "dispatcher"
            and kube.get("deployment/data-dispatcher")["spec"]["replicas"] == 1
            and "added" not in kube.get("service/data-workers")["spec"]["selector"]
            and not kube.get("deployment/data-workers")["spec"].get("paused")
            and kube.names(CHILDREN, OWNED) == children
        ),
        "edits to be undone",
    )

    kube("delete", "dataservice/data")
    eventually(lambda: not kube.names(f"{CHILDREN},pods", OWNED), "the children to be collected")
    assert kube.get("configmap/code")


def test_a_service_scales_without_its_code(kube):
    kube.apply(code(), data_service(replicas=0))
    kube.wait_ready("data")

    kube("delete", "configmap/code")
    kube("scale", "dataservice/data", "--replicas=1")

    eventually(lambda: kube.get("dataservice/data")["status"]["readyWorkers"] == 1, "a worker")
    assert kube.condition("dataservice/data", "Ready")["reason"] == "CodeNotFound"


def test_somebody_elses_object_is_reported_and_left_alone(kube):
    kube("create", "service", "clusterip", "data", "--tcp=80")
    theirs = kube.get("service/data")
    kube.apply(code(), data_service(replicas=0))

    kube.wait_for("dataservice/data", "Ready", "NameTaken", saying="Service data exists")
    assert kube.get("service/data") == theirs

    kube("delete", "service/data")
    kube.wait_ready("data")
