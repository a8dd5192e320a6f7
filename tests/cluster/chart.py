"""Installs this checkout's chart on the test cluster."""

import yaml

from tests.cluster.kubectl import PATIENCE, eventually, run

OPERATOR = "deployment/feedline-operator"
OPERATOR_NAMESPACE = "feedline-system"
OPERATOR_PODS = "app.kubernetes.io/name=feedline-operator"


def install_chart(system, chart="charts/feedline", **values):
    """Installs or upgrades to the defaults and `values`, and waits until no earlier operator is left."""
    # Helm refuses to go on from a run that was interrupted.
    system("delete", "secrets", "--selector=owner=helm,status notin (deployed,superseded,failed)")
    flags = ("--install", "--create-namespace", "--reset-values", "--take-ownership", "--force-conflicts")
    command = system.command("upgrade", "feedline", chart, "--values=-", *flags, program="helm")
    run(*command, stdin=yaml.safe_dump(values))
    system("rollout", "status", OPERATOR, f"--timeout={PATIENCE}s")
    eventually(
        lambda: not any("deletionTimestamp" in pod["metadata"] for pod in system.list("pods", OPERATOR_PODS)),
        "the earlier operator to end",
    )


def operator_log(system):
    return system("logs", f"--selector={OPERATOR_PODS}", "--tail=-1", "--ignore-errors")
