import pytest

from tests.cluster.kubectl import eventually
from tests.cluster.manifests import PROGRAMS, SMALL_WORKER, code, data_service, workers_of
from tests.cluster.readers import running, start_reader_pod

pytestmark = pytest.mark.cluster

SERVICE = "dataservice/data"
PIPELINES = [{"name": "train", "entrypoint": "pipelines:four_steps_a_second"}]
ASK_FOR_LEN = "import feedline as fl\nwith fl.Loader('train') as loader: print('steps:', len(loader))"
TRAINER = f"""
import os, sys, threading
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
{(PROGRAMS / "trainer.py").read_text()}
"""


def scalings(kube):
    events = sorted(kube.list("events"), key=lambda event: int(event["metadata"]["resourceVersion"]))
    return [event["message"] for event in events if event["reason"] in ("ScaledUp", "ScaledDown")]


@pytest.mark.timeout(600)
def test_a_pool_wakes_jumps_to_the_trainers_demand_and_goes_back_to_sleep(kube):
    def status():
        return kube.get(SERVICE)["status"]

    def allow(**autoscaling):
        kube.patch(SERVICE, {"spec": {"workers": {"autoscaling": autoscaling}}})

    autoscaling = {"minReplicas": 0, "maxReplicas": 1}
    kube.apply(
        code(), data_service(replicas=7, autoscaling=autoscaling, template=SMALL_WORKER, pipelines=PIPELINES)
    )
    start_reader_pod(kube)
    kube.wait_ready("data")
    assert (status()["wantedWorkers"], kube.names("pods", workers_of())) == (0, set())

    with running(kube, "reader", ASK_FOR_LEN) as reader:
        reader.expect("steps: 2048")

    # A worker gives 4 steps a second, and this trainer would take 10: three workers are the fewest that do.
    with running(kube, "reader", TRAINER, "0.1") as trainer:
        assert kube.wait_for(SERVICE, "ScalingLimited", "AtMaximum")["status"] == "True"
        assert (status()["readers"], status()["bottleneck"]) in {(1, "storage"), (1, "map(dawdle)")}

        allow(maxReplicas=8)
        eventually(lambda: status()["bottleneck"] == "trainer", "the waiting to end")
        size = status()["wantedWorkers"]
        assert size in (3, 4)
        trainer.finish()

    allow(scaleDownDelaySeconds=0)
    eventually(lambda: not kube.names("pods", workers_of()), "the workers to end")
    kube.wait_for(SERVICE, "Ready", "Serving", saying="0 ready, 0 wanted")
    assert kube.get(SERVICE)["spec"]["workers"]["replicas"] == 7
    woke, grew, *_, slept = scalings(kube)
    assert woke == "Workers: from 0 to 1, as a reader has come"
    assert grew.startswith(f"Workers: from 1 to {size}, as trainers wait")
    assert slept.endswith("to 0, as there is no reader")


@pytest.mark.timeout(400)
def test_a_pool_says_why_it_cannot_grow_and_holds_its_size_without_its_dispatchers_figures(kube):
    autoscaling = {"minReplicas": 2, "maxReplicas": 8, "scaleDownDelaySeconds": 0}
    nowhere = {"spec": {"nodeSelector": {"pool": "absent"}}}
    kube.apply(code(), data_service(autoscaling=autoscaling, template=nowhere))
    kube.wait_for(SERVICE, "ScalingLimited", "Unschedulable", saying="No node fits")

    # A dispatcher that serves, but not on the port at which the operator asks.
    probe = {"httpGet": {"path": "/readyz", "port": 5099}}
    container = {"name": "dispatcher", "args": ["--host=0.0.0.0", "--http-port=5099"]}
    container |= dict.fromkeys(("startupProbe", "readinessProbe", "livenessProbe"), probe)
    kube.patch(SERVICE, {"spec": {"dispatcher": {"template": {"spec": {"containers": [container]}}}}})
    kube.wait_for(SERVICE, "ScalingLimited", "DispatcherUnreachable")
    kube.patch(SERVICE, {"spec": {"workers": {"autoscaling": {"minReplicas": 0}}}})
    kube.wait_for(SERVICE, "ScalingLimited", "DispatcherUnreachable")
    status = kube.get(SERVICE)["status"]
    assert (status["wantedWorkers"], "readers" in status) == (2, False)

    kube.patch(SERVICE, {"spec": {"dispatcher": {"template": None}}})
    kube.wait_for(SERVICE, "Ready", "Serving", saying="0 ready, 0 wanted")


@pytest.mark.timeout(600)
def test_a_pool_stops_growing_where_workers_would_not_help(kube):
    kube.apply(code())
    start_reader_pod(kube)
    disk = {"host": kube.get("pod/reader")["status"]["podIP"]}
    autoscaling = {"maxReplicas": 3, "scaleDownDelaySeconds": 0}
    # The process that gets no lane must not pass for a sign of a slow network.
    services = {"lanes": ("one_lane", None, 2), "disk": ("from_one_disk", disk, 1)}
    for name, (entrypoint, args, processes) in services.items():
        pipelines = [{"name": "train", "entrypoint": f"pipelines:{entrypoint}", "args": args}]
        service = data_service(name, autoscaling=autoscaling, template=SMALL_WORKER, pipelines=pipelines)
        service["spec"]["workers"]["processes"] = processes
        kube.apply(service)

    def trainer(name):
        service = f"import os; os.environ['FEEDLINE_SERVICE'] = '{name}:5050'"
        return running(kube, "reader", service + TRAINER, "0.05")

    with running(kube, "reader", (PROGRAMS / "disk.py").read_text()) as storage:
        storage.expect("listening")
        with trainer("lanes"), trainer("disk"):
            kube.wait_for("dataservice/lanes", "ScalingLimited", "TooFewLanes")
            kube.wait_for("dataservice/disk", "ScalingLimited", "GrowthDidNotHelp")
            eventually(lambda: len(scalings(kube)) >= 2, "the useless workers to be given back")

    grew, shrank, *_ = scalings(kube)
    assert grew.startswith("Workers: from 1 to 3")
    assert shrank == "Workers: from 3 to 2, as the others were not needed"
    assert kube.get("dataservice/lanes")["status"]["wantedWorkers"] == 1
