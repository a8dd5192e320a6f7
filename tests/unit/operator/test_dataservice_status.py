from datetime import timedelta

import pytest

from feedline_operator.dataservice.deployments import build_dispatcher, build_workers
from feedline_operator.dataservice.status import Observed, decide
from feedline_operator.objects.conditions import Problem
from tests.unit.operator.resources import CONFIG, NOW, data_service, exited, pod, with_status

SERVICE = data_service(workers={"replicas": 2})
LATER = NOW + timedelta(hours=1)


def live(deployment, **status):
    """The Deployment when it is rolled out, but for `status`."""
    counts = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), deployment["spec"]["replicas"])
    deployment["metadata"]["generation"] = 5
    return deployment | {"status": counts | {"observedGeneration": 5} | status}


def observe(service=SERVICE, *, dispatcher=None, workers=None, pods=(), obstacle=None):
    return Observed(
        dispatcher=live(build_dispatcher(service, CONFIG), **(dispatcher or {})),
        workers=live(build_workers(service, CONFIG, None), **(workers or {})),
        pods=list(pods),
        obstacle=obstacle,
    )


def crashed_worker(code_copy):
    template = build_workers(SERVICE, CONFIG, code_copy)["spec"]["template"]
    return pod(metadata=template["metadata"], state=exited(1))


QUOTA = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}
NOT_READY = {
    "nothing yet": (Observed(dispatcher=None, workers=None, pods=[]), "WaitingForDispatcher"),
    "no dispatcher": (observe(dispatcher={"readyReplicas": 0}), "WaitingForDispatcher"),
    "a worker short": (observe(workers={"readyReplicas": 1}), "WaitingForWorkers"),
    "a stale Deployment status": (observe(workers={"observedGeneration": 4}), "WaitingForWorkers"),
    "old workers": (observe(workers={"replicas": 3, "updatedReplicas": 1}), "RollingOut"),
    "a quota": (observe(workers={"readyReplicas": 1, "conditions": [QUOTA]}), "PodsRefused"),
    "a crash": (observe(workers={"readyReplicas": 1}, pods=[crashed_worker(None)]), "Crashing"),
    "a crash of replaced code": (
        observe(workers={"readyReplicas": 1}, pods=[crashed_worker("old")]),
        "WaitingForWorkers",
    ),
    "an obstacle": (observe(obstacle=Problem("CodeNotFound", "")), "CodeNotFound"),
}


@pytest.mark.parametrize("case", NOT_READY)
def test_why_a_service_is_not_ready(case):
    observed, reason = NOT_READY[case]
    (ready,) = decide(SERVICE, observed, NOW).status.conditions
    assert (ready.type, ready.status, ready.reason) == ("Ready", "False", reason)


def test_the_status_of_a_ready_service():
    assert decide(SERVICE, observe(), NOW).status.to_manifest() == {
        "observedGeneration": 3,
        "address": "photos.ml.svc:5050",
        "profilerAddress": "photos-profiler.ml.svc:5050",
        "workers": 2,
        "readyWorkers": 2,
        "selector": "feedline.dev/data-service=photos,app.kubernetes.io/component=worker",
        "conditions": [
            {
                "type": "Ready",
                "status": "True",
                "reason": "Serving",
                "message": "Workers: 2 ready, 2 wanted",
                "observedGeneration": 3,
                "lastTransitionTime": "2030-01-01T00:00:00Z",
            }
        ],
    }


def test_turning_the_profiler_off_takes_its_address_away():
    off = with_status(data_service(profiler={"enabled": False}), decide(SERVICE, observe(), NOW))
    assert off.status.profiler_address
    assert "profilerAddress" not in decide(off, observe(off), NOW).status.to_manifest()


def test_a_service_that_wants_no_workers_is_ready_without_them():
    idle = data_service(workers={"replicas": 0})
    assert decide(idle, observe(idle), NOW).status.conditions[0].status == "True"


def test_only_a_change_moves_the_clock_or_makes_an_event():
    first = decide(SERVICE, observe(), NOW)
    same = decide(with_status(SERVICE, first), observe(), LATER)
    changed = decide(with_status(SERVICE, first), observe(workers={"readyReplicas": 1}), LATER)

    assert (same.status, same.events) == (first.status, ())
    assert changed.status.conditions[0].last_transition_time == LATER
    assert [event.reason for event in first.events + changed.events] == ["Serving", "WaitingForWorkers"]


def test_only_an_obstacle_is_retried():
    assert decide(SERVICE, observe(obstacle=Problem("Rejected", "")), NOW).retry
    assert not decide(SERVICE, observe(workers={"readyReplicas": 0}), NOW).retry
