"""What `hack/cluster` and the cluster tests do when there is no cluster."""

import os
import subprocess
import sys

import pytest


@pytest.fixture
def run(pytestconfig):
    def run(*command, **variables):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in ("REQUIRE_CLUSTER", "FEEDLINE_DEV_KUBECONFIG")
        }
        return subprocess.run(
            command, env=inherited | variables, cwd=pytestconfig.rootpath, capture_output=True, text=True
        )

    return run


def test_the_tests_are_skipped_loudly(run):
    result = run("hack/cluster", "test", CLUSTER="none")
    assert result.returncode == 0
    assert "CLUSTER TESTS SKIPPED" in result.stdout


@pytest.mark.parametrize(
    ("command", "variables", "message"),
    [
        (["hack/cluster", "test"], {"CLUSTER": "none", "REQUIRE_CLUSTER": "1"}, "no cluster"),
        (["hack/cluster-demo"], {"CLUSTER": "none"}, "no cluster"),
        (["hack/cluster", "test"], {"CLUSTER": "minikube"}, "must be kind, local or none"),
    ],
)
def test_a_cluster_that_is_needed_and_missing_is_an_error(run, command, variables, message):
    result = run(*command, **variables)
    assert result.returncode == 1
    assert message in result.stderr


def test_plain_pytest_does_not_take_the_users_kubeconfig_for_a_test_cluster(run, tmp_path):
    kubeconfig = tmp_path / "config"
    kubeconfig.touch()
    result = run(sys.executable, "-m", "pytest", "-rs", "tests/cluster", KUBECONFIG=str(kubeconfig))
    assert result.returncode == 0
    assert "run these tests with `hack/cluster test`" in result.stdout
    assert "passed" not in result.stdout
