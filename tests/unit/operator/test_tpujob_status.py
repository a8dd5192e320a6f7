import pytest

from feedline_operator.objects.conditions import Problem
from feedline_operator.tpujob.status import Observed, decide
from tests.unit.operator.resources import NOW, exited, pod, tpu_job

DELETED = {"deletionTimestamp": "2030-01-01T00:00:00Z"}


def batch_job(condition=None, **metadata):
    conditions = (
        [{"type": condition, "status": "True", "reason": "BackoffLimitExceeded"}] if condition else []
    )
    return {
        "metadata": {"uid": "current", **metadata},
        "spec": {"completions": 2},
        "status": {"conditions": conditions},
    }


def host(name="host", owner="current", **fields):
    return pod(name, metadata={"ownerReferences": [{"uid": owner}]}, **fields)


def outcome(job, *pods, **observed):
    return decide(tpu_job(), Observed(batch_job=job, pods=list(pods), **observed), NOW)


NO_IMAGE = {"waiting": {"reason": "ImagePullBackOff"}}
CASES = {
    "an obstacle": (outcome(None, obstacle=Problem("Rejected", "")), "Pending", "Rejected"),
    "old pods": (outcome(None, host(owner="old")), "Pending", "WaitingForOldPods"),
    "one host": (outcome(batch_job(), host(), host(phase="Pending")), "Pending", "WaitingForHosts"),
    "another Job's host": (outcome(batch_job(), host(), host(owner="old")), "Pending", "WaitingForHosts"),
    "a quota": (outcome(batch_job(), host(), refusal="quota"), "Pending", "PodsRefused"),
    "no image": (outcome(batch_job(), host(phase="Pending", state=NO_IMAGE)), "Pending", "ImagePullFailed"),
    "all hosts": (outcome(batch_job(), host(), host()), "Running", "HostsRunning"),
    "one host done": (outcome(batch_job(), host(), host(phase="Succeeded")), "Running", "HostsRunning"),
    "complete": (outcome(batch_job("Complete")), "Succeeded", "Completed"),
    "complete, then deleted": (outcome(batch_job("Complete", **DELETED)), "Succeeded", "Completed"),
    "failing": (outcome(batch_job("FailureTarget"), host()), "Failed", "HostFailed"),
    "failed": (outcome(batch_job("Failed")), "Failed", "HostFailed"),
    "failed by its deletion": (outcome(batch_job("Failed", **DELETED)), "Pending", "WaitingForOldPods"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_state_and_its_conditions(case):
    result, state, reason = CASES[case]
    conditions = result.status.conditions
    assert result.status.state == state
    assert {each.reason for each in conditions} == {reason}
    assert [each.type for each in conditions if each.status == "True"] == (
        [] if state == "Pending" else [state]
    )


def test_the_first_host_to_fail_is_blamed():
    peer = host("host-0", phase="Failed", state=exited(134, "lost a peer", at="2030-01-01T00:00:09Z"))
    cause = host("host-1", phase="Failed", state=exited(1, "loss is NaN", at="2030-01-01T00:00:01Z"))
    (event,) = outcome(batch_job("Failed"), peer, cause).events
    assert event == Problem("HostFailed", "Container main of pod host-1 exited with code 1: loss is NaN")


def test_a_deleted_host_is_told_from_a_crashed_one():
    deleted = host(phase="Failed", state=exited(137))
    deleted["metadata"] |= DELETED
    assert outcome(batch_job("Failed"), deleted).events[0].message.endswith("137 after the pod was deleted")


def test_a_pod_that_the_kubelet_turned_away_gives_its_reason():
    evicted = host(phase="Failed")
    evicted["status"]["message"] = "The node was low on memory"
    assert "low on memory" in outcome(batch_job("Failed"), evicted).events[0].message


def test_missing_pods_are_polled_for_until_the_job_ends():
    assert outcome(batch_job(), host()).retry
    assert not outcome(batch_job(), host(), host()).retry
    assert not outcome(batch_job("Failed"), host()).retry
