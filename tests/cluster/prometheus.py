"""A real Prometheus on loopback, set up from a PodMonitor as the Prometheus Operator would do it."""

import json
import os
import re
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager

import psutil
import yaml

from tests.cluster.kubectl import eventually, run

_OPERATORS_RELABELINGS = [
    {"sourceLabels": ["__meta_kubernetes_namespace"], "targetLabel": "namespace"},
    {"sourceLabels": ["__meta_kubernetes_pod_name"], "targetLabel": "pod"},
    {"sourceLabels": ["__meta_kubernetes_pod_container_name"], "targetLabel": "container"},
]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def discovered(deployment, address):
    """What Kubernetes discovery would say of the Deployment's pod, if it listened at `address`."""
    template = deployment["spec"]["template"]
    labels = template["metadata"]["labels"]
    facts = {
        "namespace": deployment["metadata"]["namespace"],
        "pod_name": f"{deployment['metadata']['name']}-0",
        "pod_container_name": template["spec"]["containers"][0]["name"],
        **{"pod_label_" + re.sub(r"\W", "_", name): value for name, value in labels.items()},
    }
    return {"targets": [address], "labels": {f"__meta_kubernetes_{k}": v for k, v in facts.items()}}


def scrape_config(pod_monitor, targets):
    (endpoint,) = pod_monitor["spec"]["podMetricsEndpoints"]
    return {
        "job_name": pod_monitor["metadata"]["name"],
        "metrics_path": endpoint["path"],
        "scrape_interval": endpoint["interval"],
        "static_configs": targets,
        "relabel_configs": [
            {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in relabeling.items()}
            for relabeling in _OPERATORS_RELABELINGS + endpoint["relabelings"]
        ],
    }


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def is_ready(self):
        try:
            _DIRECT.open(f"{self._url}/-/ready", timeout=30).close()
        except urllib.error.HTTPError:
            return False
        return True

    def series(self, query):
        """The labels of each series that has a number for its value now."""
        return [
            each["metric"] for each in self._get("query", query=query)["result"] if each["value"][1] != "NaN"
        ]

    def rules(self, group):
        (found,) = (each for each in self._get("rules")["groups"] if each["name"] == group)
        return found["rules"]

    def _get(self, path, **parameters):
        url = f"{self._url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with _DIRECT.open(url, timeout=30) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None


@contextmanager
def running_prometheus(folder, scrape, rule_groups):
    config = {
        "global": {"evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [scrape],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "rules.yaml").write_text(yaml.safe_dump({"groups": rule_groups}))
    path = run("hack/tools", "prometheus").strip() + os.pathsep + os.environ["PATH"]
    command = [shutil.which("prometheus", path=path), "--web.listen-address=127.0.0.1:0", "--log.level=warn"]

    with subprocess.Popen(command, cwd=folder) as process:

        def serving():
            assert process.poll() is None, "Prometheus has exited"
            sockets = psutil.Process(process.pid).net_connections()
            found = [Prometheus(each.laddr.port) for each in sockets if each.status == psutil.CONN_LISTEN]
            return found and found[0].is_ready() and found[0]

        try:
            yield eventually(serving, "Prometheus to start")
        finally:
            process.kill()
