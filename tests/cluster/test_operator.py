"""The operator when things go wrong around it: replicas, watches, the API server, a bad neighbour."""

import json
import re
import signal
from contextlib import suppress
from datetime import datetime, timedelta

import pytest

from tests.cluster.chart import OPERATOR, operator_log
from tests.cluster.kubectl import PATIENCE, ROOT, CommandError, eventually, run
from tests.cluster.manifests import code, reader_pod
from tests.cluster.operators import leading_pod, metrics_of, operator_pods, operator_process, podless_service
from tests.cluster.relay import relayed

pytestmark = pytest.mark.cluster

LEADER, PASSES = "feedline_operator_leader", "feedline_operator_passes_total"


def beside_the_installed_one(kube):
    """Flags for an operator with a Lease of its own. It builds the same children, so the two do not fight."""
    return f"--namespace={kube.namespace}", f"--watch-namespace={kube.namespace}"


def answers_a_change(kube, replicas):
    kube("scale", "dataservice/data", f"--replicas={replicas}")
    eventually(lambda: kube.get("deployment/data-workers")["spec"]["replicas"] == replicas, "the new size")


def settled(kube):
    kube.apply(code(), podless_service())
    kube.wait_for("dataservice/data", "Ready", "Unschedulable")


@pytest.mark.timeout(300)
def test_a_standby_takes_over_from_a_frozen_leader_which_then_stands_by(kube, tmp_path):
    def replica(name):
        return operator_process(kube.kubeconfig, tmp_path / name, *beside_the_installed_one(kube))

    def lease():
        return kube.get("lease/feedline-operator")["spec"]

    settled(kube)
    with replica("first") as first:
        first.logged("leading as ")
        with replica("second") as second:
            assert second.logged("standing by for ") == lease()["holderIdentity"]
            eventually(lambda: second.get("/readyz")[0] == 200, "the standby to be ready")
            eventually(lambda: first.metrics().total(PASSES), "the leader's first pass")
            assert (second.metrics().total(LEADER), second.metrics().total(PASSES)) == (0, 0)

            first.process.send_signal(signal.SIGSTOP)
            last_renewal = datetime.fromisoformat(lease()["renewTime"])
            assert second.logged("leading as ") == lease()["holderIdentity"]
            gap = datetime.fromisoformat(lease()["acquireTime"]) - last_renewal
            assert timedelta(seconds=15) < gap < timedelta(seconds=30)
            eventually(lambda: second.metrics().total(PASSES), "the new leader's first pass")

            first.process.send_signal(signal.SIGCONT)
            first.logged("standing by for ")
            passes = {each: each.metrics().total(PASSES) for each in (first, second)}
            answers_a_change(kube, 1)
            eventually(lambda: second.metrics().total(PASSES) > passes[second], "the leader to answer")
            assert (first.metrics().total(LEADER), first.metrics().total(PASSES)) == (0, passes[first])

            second.process.terminate()
            assert second.process.wait(PATIENCE) == 0
            assert second.records()[-1]["message"] == "handed the Lease back"
            eventually(lambda: first.metrics().total(LEADER), "the first replica to lead again")


@pytest.mark.parametrize("resource", ["dataservices", "deployments"])
def test_the_probes_fail_while_a_watch_stalls_and_not_while_it_is_only_quiet(kube, tmp_path, resource):
    config = tmp_path / "kubeconfig"
    flags = *beside_the_installed_one(kube), "--stall-seconds=8"
    with relayed(kube, config) as relay, operator_process(config, tmp_path / "log", *flags) as operator:
        eventually(lambda: operator.get("/readyz")[0] == 200, "the operator to be ready")

        relay.stalled = resource
        eventually(lambda: f"watch of {resource} in" in operator.get("/healthz")[1], "the stall to show")
        assert operator.get("/healthz")[0] == operator.get("/readyz")[0] == 503
        assert operator.metrics().total("feedline_operator_watching") == 0

        # No watch has had anything to report, for longer than a stall takes.
        relay.stalled = None
        eventually(lambda: operator.get("/healthz")[0] == operator.get("/readyz")[0] == 200, "the recovery")


def test_metrics_and_json_logs_tell_what_happened_to_a_resource(kube, system):
    settled(kube)

    def conditions():
        return leader().total("feedline_operator_conditions", type="Ready", reason="Unschedulable")

    def leader():
        return metrics_of(system, leading_pod(system))

    eventually(conditions, "the resource to be counted")
    metrics = leader()
    assert metrics.total("feedline_operator_events_total", kind="DataService", reason="Unschedulable")
    assert metrics.total("feedline_operator_api_requests_total", method="PATCH", resource="deployments")
    assert [metrics_of(system, pod).total(LEADER) for pod in operator_pods(system)] in ([0, 1], [1, 0])
    served = {re.sub("_(bucket|count|sum)$", "", each.name) for each in metrics.samples}
    documented = re.findall(
        r"^\| `(feedline_\w+)`", (ROOT / "docs/reference/operator.md").read_text(), re.MULTILINE
    )
    assert {name for name in served if name.startswith("feedline")} == set(documented)

    records = map(json.loads, operator_log(system).splitlines())
    ours = [each for each in records if each.get("namespace") == kube.namespace]
    assert {(each["kind"], each["name"]) for each in ours} == {("DataService", "data")}
    assert f"applied Deployment {kube.namespace}/data-workers" in [each["message"] for each in ours]


@pytest.mark.usefixtures("hanging_webhook")
def test_resources_whose_passes_hang_do_not_hold_up_another(kube, system):
    hanging = [f"hangs-{number}" for number in range(20)]
    kube.apply(code(), *(podless_service(name) for name in hanging), podless_service())

    # The last in line is served while the first is still in its first request.
    eventually(lambda: kube.condition("dataservice/data", "Ready"), "the last resource's pass")
    records = map(json.loads, operator_log(system).splitlines())
    assert next(each["name"] for each in records if each.get("namespace") == kube.namespace) == "data"
    assert not kube.names("services", f"feedline.dev/data-service in ({','.join(hanging)})")


@pytest.fixture
def hanging_webhook(kube):
    """Holds up the creation of a Service for any DataService in the namespace but `data`."""
    listen = (
        "import socket; server = socket.create_server(('', 8443)); print('listening'); held = []\n"
        "while True: held.append(server.accept()); print('called')"
    )
    kube.apply(code(), reader_pod("", "python", "-c", listen))
    kube("wait", "pod/reader", "--for=condition=Ready", f"--timeout={PATIENCE}s")
    eventually(lambda: "listening" in kube("logs", "reader"), "the webhook to listen")
    address = kube.get("pod/reader")["status"]["podIP"]
    owner = "feedline.dev/data-service"
    others = [{"key": owner, "operator": "Exists"}, {"key": owner, "operator": "NotIn", "values": ["data"]}]
    webhook = {
        "name": "hangs.feedline.dev",
        "clientConfig": {"url": f"https://{address}:8443"},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["services"], "operations": ["CREATE"]}
        ],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": kube.namespace}},
        "objectSelector": {"matchExpressions": others},
        "timeoutSeconds": 30,
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    kind = "ValidatingWebhookConfiguration"
    metadata = {"name": kube.namespace}
    kube.apply(
        {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": metadata,
            "webhooks": [webhook],
        }
    )

    def is_called():
        metadata = {"name": "trial", "labels": {owner: "trial"}}
        trial = {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None"}}
        flags = "--dry-run=server", "--validate=false", "--request-timeout=1s"
        with suppress(CommandError):
            kube("create", "--filename=-", *flags, stdin=json.dumps(trial))
        return "called" in kube("logs", "reader")

    eventually(is_called, "the API server to call the webhook")
    yield
    kube("delete", kind, kube.namespace)


@pytest.mark.exclusive
def test_the_same_processes_work_on_after_the_api_server_restarts_and_hand_over_when_deleted(kube, system):
    settled(kube)
    pods = operator_pods(system)

    run("hack/cluster", "restart-apiserver")

    answers_a_change(kube, 1)
    eventually(lambda: all(is_watching(system, pod) for pod in pods), "every watch to be open again")
    kube("delete", "service/data")
    eventually(lambda: kube.get("service/data"), "the child to come back")
    assert operator_pods(system) == pods

    leader = leading_pod(system)
    system("delete", "pod", leader)
    assert leading_pod(system) != leader
    answers_a_change(kube, 2)
    system("rollout", "status", OPERATOR, f"--timeout={PATIENCE}s")


def is_watching(system, pod):
    return metrics_of(system, pod).total("feedline_operator_watching")
