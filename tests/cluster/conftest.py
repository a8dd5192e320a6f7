"""Fixtures for the tests that need a real cluster. `hack/cluster test` provides one."""

import os
import re
import secrets

import pytest

from tests.cluster.kubectl import Kubectl

OPERATOR_NAMESPACE = "feedline-system"
# The API server answers 429 while it fills its cache of a new CRD, and kopf logs that retry as an error.
UNEXPECTED_ERROR = re.compile(
    r"^\S+ \S+ ERROR (?!.*will retry.*storage is \(re\)initializing).*", re.MULTILINE
)


@pytest.fixture(scope="session", autouse=True)
def kubeconfig():
    # Never KUBECONFIG or ~/.kube/config: these tests install and delete cluster-wide objects.
    path = os.environ.get("FEEDLINE_DEV_KUBECONFIG")
    if not path:
        pytest.skip("no test cluster: run these tests with `hack/cluster test`")
    return path


@pytest.fixture
def system(kubeconfig):
    """kubectl in the operator's namespace, with the chart installed."""
    system = Kubectl(kubeconfig, OPERATOR_NAMESPACE)
    if not system.get("deployment/feedline-operator"):
        system.helm("upgrade", "--install", "feedline", "charts/feedline", "--create-namespace", "--wait")
    return system


@pytest.fixture(scope="session")
def reported_errors():
    """The operator's log outlives a test, and each error in it should fail only one."""
    return set()


@pytest.fixture
def kube(system, reported_errors):
    """kubectl in a new namespace that enforces Pod Security `restricted`."""
    kube = Kubectl(system.kubeconfig, f"test-{secrets.token_hex(3)}")
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    kube.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": kube.namespace, "labels": labels}}
    )
    yield kube
    # pytest shows this only for a test that failed.
    print(kube("get", "dataservices,tpujobs,pods", "--output=wide"), kube("events"), sep="\n")
    log = system("logs", "--selector=app.kubernetes.io/name=feedline-operator", "--tail=-1")
    print(*(line for line in log.splitlines() if kube.namespace in line), sep="\n")
    kube("delete", "dataservices,tpujobs", "--all")
    kube("delete", "namespace", kube.namespace, "--wait=false")
    errors = set(UNEXPECTED_ERROR.findall(log)) - reported_errors
    reported_errors.update(errors)
    assert not errors, log
