"""Captures from outside the cluster, and the switch that forbids them."""

import json

import pytest

from feedline.profiler.profiler_pb2 import XSpace
from feedline.profiler.xspace import events
from tests.cluster.kubectl import CommandError, eventually, run
from tests.cluster.manifests import PROGRAMS, code, data_service, reader_pod, workers_of
from tests.support.servers import FEEDLINE

pytestmark = pytest.mark.cluster

SLOW = [{"name": "train", "entrypoint": "pipelines:slow"}]
SERVERS = "feedline.dev/data-service=data"


def is_busy(address):
    status = json.loads(run(*FEEDLINE, "status", address, "--json"))
    return [each["steps_per_second"] > 0 for each in status["workers"] + status["readers"]] == [True] * 3


def test_one_port_forward_captures_a_busy_service_until_the_profiler_is_turned_off(kube, tmp_path):
    kube.apply(code(), data_service(replicas=2, pipelines=SLOW))
    kube.wait_ready("data")
    kube.apply(reader_pod("data:5050", "python", "-c", (PROGRAMS / "trainer.py").read_text(), "0"))

    with kube.port_forward("svc/data-profiler", 5050) as address:
        eventually(lambda: is_busy(address), "both workers and the reader to be at work")
        run(*FEEDLINE, "profile", address, "--logdir", tmp_path, "--seconds", "1")

    (trace,) = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    space = XSpace.FromString(trace.read_bytes())
    assert not space.warnings
    first, second = (pod["metadata"]["name"] for pod in kube.list("pods", workers_of()))
    for pod in (first, second):
        recorded = {event.name for event in events(space) if pod in event.plane}
        assert recorded >= {"map(fetch)", "random_map(add_noise)"}
    assert "wait" in {event.name for event in events(space) if event.plane.startswith("reader")}

    kube("delete", "pod/reader")
    before = kube.names("pods", SERVERS)
    kube.patch("dataservice/data", {"spec": {"profiler": {"enabled": False}, "workers": {"replicas": 1}}})
    kube.wait_ready("data")

    assert kube.names("services") == {"service/data", "service/data-workers"}
    assert "profilerAddress" not in kube.get("dataservice/data")["status"]
    (dispatcher,) = kube.names("pods", f"{SERVERS},app.kubernetes.io/component=dispatcher") - before
    (worker,) = kube.names("pods", workers_of()) - before
    for pod, port in ((dispatcher, 5050), (worker, 5051)):
        with pytest.raises(CommandError, match="the profiler is turned off"):
            kube("exec", pod, "--", "feedline", "profile", f"127.0.0.1:{port}", "--logdir=/tmp/trace")
