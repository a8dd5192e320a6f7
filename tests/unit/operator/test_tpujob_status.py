import pytest

from feedline_operator.objects.conditions import Problem
from feedline_operator.tpujob.status import Observed, decide
from tests.unit.operator.resources import NOW, exited, pod, tpu_job, with_status

DELETED = {"deletionTimestamp": "2030-01-01T00:00:00Z"}
DELETED_LATER = {"deletionTimestamp": "2030-01-01T00:00:09Z"}


def batch_job(condition=None, succeeded=0, **metadata):
    details = {
        "status": "True",
        "reason": "BackoffLimitExceeded",
        "lastTransitionTime": "2030-01-01T00:00:01Z",
    }
    conditions = [{"type": condition, **details}] if condition else []
    return {
        "metadata": {"uid": "current", **metadata},
        "spec": {"completions": 2},
        "status": {"conditions": conditions, "succeeded": succeeded},
    }


def host(name="host", owner="current", **fields):
    return pod(name, metadata={"ownerReferences": [{"uid": owner}]}, **fields)


def outcome(job, *pods, after=None, **observed):
    resource = with_status(tpu_job(), after) if after else tpu_job()
    return decide(resource, Observed(batch_job=job, pods=list(pods), **observed), NOW)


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
    "failed by its deletion": (outcome(batch_job("Failed", **DELETED)), "Failed", "JobDeleted"),
    "failed, then deleted": (outcome(batch_job("Failed", **DELETED_LATER)), "Failed", "HostFailed"),
    "being deleted": (outcome(batch_job(**DELETED), host(), host()), "Failed", "JobDeleted"),
    "vanished": (outcome(None, after=outcome(batch_job())), "Failed", "JobDeleted"),
    "one host done and gone": (outcome(batch_job(succeeded=1), host()), "Running", "HostsRunning"),
    "gone and not yet counted": (
        outcome(batch_job(), host(), after=outcome(batch_job(), host(), host())),
        "Running",
        "HostsRunning",
    ),
    "one host done, one waiting": (
        outcome(batch_job(succeeded=1), host(phase="Succeeded", state=exited(143)), host(phase="Pending")),
        "Pending",
        "WaitingForHosts",
    ),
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
    assert not outcome(batch_job(succeeded=1), host()).retry
    assert not outcome(batch_job("Failed"), host()).retry


def test_a_sidecar_that_was_stopped_is_not_blamed():
    failed = host(phase="Failed", state=exited(1, "loss is NaN"))
    failed["spec"] = {"initContainers": [{"name": "agent", "restartPolicy": "Always"}]}
    failed["status"]["initContainerStatuses"] = [{"name": "agent", "state": exited(143)}]
    assert outcome(batch_job("Failed"), failed).events[0].message.endswith("loss is NaN")
