"""Watches and steers the hosts of a TPUJob."""

import importlib.util
import json
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.cluster.kubectl import CommandError, eventually

# Says who it is, then waits to be told an exit code. On SIGTERM it exits with 0, as if it had saved.
PUPPET = """
import json, os, pathlib, signal, time

signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
print(json.dumps(dict(os.environ)), flush=True)
order = pathlib.Path("/tmp/exit")
while not (order.exists() and order.read_text()):
    time.sleep(0.1)
print("told to exit with", order.read_text().strip(), flush=True)
os._exit(int(order.read_text()))
"""


class Gang:
    def __init__(self, kube, name="job"):
        self.kube, self.name = kube, name
        self.target, self.selector = f"tpujob/{name}", f"feedline.dev/tpu-job={name}"

    @property
    def status(self):
        return self.kube.get(self.target).get("status", {})

    @property
    def counts(self):
        status = self.status
        return status["attempt"], status["restarts"], status["disruptions"]

    def wait_for(self, reason, saying="", type_="Running"):
        return self.kube.wait_for(self.target, type_, reason, saying)

    def wait_for_state(self, state, attempt):
        def probe():
            status = self.status
            assert status.get("state") in (state, None) or "completionTime" not in status, status
            return (status.get("state"), status.get("attempt")) == (state, attempt) and status

        return eventually(probe, f"{self.name} to be {state} in attempt {attempt}")

    def pods(self, attempt=None):
        """By host name."""
        selector = self.selector + ("" if attempt is None else f",feedline.dev/attempt={attempt}")
        return {pod["spec"]["hostname"]: pod for pod in self.kube.list("pods", selector)}

    def pod_name(self, host):
        return self.pods()[f"{self.name}-{host}"]["metadata"]["name"]

    def log(self, host):
        """`host` is such as `0-1`. The log is empty until its trainer has started."""
        with suppress(KeyError, CommandError):
            return self.kube("logs", self.pod_name(host))
        return ""

    def puppets(self, attempt, hosts=("0-0", "0-1")):
        """Waits for the puppets of an attempt, and returns their environments."""
        self.wait_for_state("Running", attempt)
        logs = [eventually(lambda host=host: self.log(host), f"host {host} to speak") for host in hosts]
        return [json.loads(log.splitlines()[0]) for log in logs]

    def tell(self, host, code):
        self.kube("exec", self.pod_name(host), "--", "sh", "-c", f"echo {code} >/tmp/exit")


@contextmanager
def host_folder(kube, claim, path, mode="ReadWriteMany"):
    """Offers a folder of this machine to the claim of that name. `restricted` forbids hostPath in pods."""
    name = f"{kube.namespace}-{claim}"
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": [mode],
        "hostPath": {"path": str(path)},
        "claimRef": {"namespace": kube.namespace, "name": claim},
    }
    kube.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
    try:
        yield
    finally:
        kube("delete", "persistentvolume", name, "--wait=false")


@contextmanager
def with_package(kube, package, job):
    """Lends the job's trainer this interpreter's packages, which are too big for an image."""
    if os.environ.get("CLUSTER") != "local":
        pytest.skip(f"{package} is mounted from this machine, which only the local cluster's node shares")
    if sys.version_info[:2] != (3, 11):
        pytest.skip(f"{package} is mounted from this interpreter, and the images have Python 3.11")
    spec = {"accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "1Gi"}}}
    pod = job["spec"]["template"]["spec"]
    pod["volumes"] = [{"name": "site", "persistentVolumeClaim": {"claimName": "site", "readOnly": True}}]
    pod["containers"][0]["volumeMounts"] = [{"name": "site", "mountPath": "/site"}]
    pod["containers"][0].setdefault("env", []).append({"name": "PYTHONPATH", "value": "/site"})
    site = Path(importlib.util.find_spec(package).origin).resolve().parents[1]
    with host_folder(kube, "site", site, "ReadOnlyMany"):
        kube.apply(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "site"}, "spec": spec}
        )
        yield job
