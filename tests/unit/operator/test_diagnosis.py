from datetime import timedelta

import pytest

from feedline_operator.objects.conditions import Problem
from feedline_operator.objects.diagnosis import (
    diagnose,
    diagnose_creation,
    diagnose_readiness,
    is_being_created,
)
from tests.unit.operator.resources import NOW, exited, pod

BACK_OFF = {"waiting": {"reason": "CrashLoopBackOff"}}


@pytest.mark.parametrize(
    "healthy",
    [
        {"metadata": {"name": "new"}, "status": {"phase": "Pending"}},
        pod(state={"waiting": {"reason": "ContainerCreating"}}),
        pod(ready=True, lastState=exited(1)),
        pod(state=exited(0)),
        pod(state=exited(143), metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"}),
        pod(state=exited(137), phase="Failed"),
    ],
    ids=["new", "starting", "recovered", "completed", "deleted", "evicted"],
)
def test_an_ordinary_pod_has_no_problem(healthy):
    assert diagnose([healthy]) is None


def test_a_crash_gives_the_end_of_the_log():
    problem = diagnose([pod(state=BACK_OFF, lastState=exited(1, "noise\n" * 500 + "the reason\n"))])
    assert problem.reason == "Crashing"
    assert problem.message.startswith("Container main of pod pod exited with code 1: ...")
    assert problem.message.endswith("noise\nthe reason")
    assert len(problem.message) < 1024


def test_a_kill_for_memory_is_named():
    killed = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    assert diagnose([pod(state=BACK_OFF, lastState=killed)]).message.endswith("code 137 (OOMKilled)")


def test_an_init_container_counts():
    waiting = {"name": "fetch", "state": {"waiting": {"reason": "ErrImagePull", "message": "denied"}}}
    stuck = {"metadata": {"name": "pod"}, "status": {"initContainerStatuses": [waiting]}}
    assert diagnose([stuck]) == Problem("ImagePullFailed", "Container fetch of pod pod: denied")


def test_the_answer_does_not_depend_on_the_order_of_the_pods():
    pods = [pod(name, state=exited(1)) for name in "ab"]
    assert diagnose(pods) == diagnose(reversed(pods))


@pytest.mark.parametrize(
    ("phase", "ready", "minutes", "reason"),
    [
        ("Running", "False", 5, "PodNotReady"),
        ("Running", "False", 4, None),
        ("Running", "True", 60, None),
        ("Failed", "False", 60, None),
    ],
)
def test_a_pod_that_runs_and_never_gets_ready_is_named_in_the_end(phase, ready, minutes, reason):
    waiting = pod(phase=phase)
    condition = {"type": "Ready", "status": ready, "lastTransitionTime": "2030-01-01T00:00:00Z"}
    waiting["status"]["conditions"] = [condition]
    problem = diagnose_readiness(waiting, NOW + timedelta(minutes=minutes))
    assert (problem and problem.reason) == reason


def test_a_pod_that_stays_in_creation_is_explained_by_its_latest_event_alone():
    creating = pod(phase="Pending", state={"waiting": {"reason": "ContainerCreating"}})
    story = [
        ("Scheduled", "", None),
        ("FailedMount", "failed to sync secret cache", None),
        ("FailedMount", "secret not found", "Pod pod: secret not found"),
        ("Pulling", "", None),
    ]
    events = []
    for reason, message, expected in story:
        events.insert(0, {"metadata": {"name": f"pod.{len(events)}"}, "reason": reason, "message": message})
        problem = diagnose_creation(creating, events)
        assert (problem and problem.message) == expected
    assert (is_being_created(creating), is_being_created(pod(state={"running": {}}))) == (True, False)
