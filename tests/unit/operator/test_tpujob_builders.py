import re

import pytest

from feedline.tpu import ACCELERATORS, host_environment, slice_shape
from feedline_operator.api.base import DNS_LABEL, MAX_NAME_LENGTH
from feedline_operator.tpujob.hosts import gang_of
from feedline_operator.tpujob.job import build_job
from feedline_operator.tpujob.service import build_service
from tests.unit.operator.resources import environment, pod_spec, tpu_job

SLICES = [(name, topology) for name, each in ACCELERATORS.items() for topology in each.topologies]
INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}


def job_with(*containers, **spec):
    return tpu_job(template={"spec": {"containers": list(containers), **spec}})


@pytest.mark.parametrize(("accelerator", "topology"), SLICES)
def test_every_slice_gets_its_hosts_chips_and_valid_names(accelerator, topology):
    shape = slice_shape(accelerator, topology)
    job = build_job(tpu_job("j" * MAX_NAME_LENGTH, accelerator=accelerator, topology=topology))
    (trainer,) = pod_spec(job)["containers"]

    assert job["spec"]["completions"] == job["spec"]["parallelism"] == shape.hosts
    assert trainer["resources"]["limits"] == {"google.com/tpu": str(shape.chips_per_host)}
    assert pod_spec(job)["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": shape.accelerator.node_label,
        "cloud.google.com/gke-tpu-topology": topology,
    }
    hosts = environment(trainer)["TPU_WORKER_HOSTNAMES"].split(",")
    assert len(set(hosts)) == shape.hosts
    for label in hosts[-1].split("."):
        assert re.match(DNS_LABEL, label)
        assert len(f"{label}-abcde") <= 63


@pytest.mark.parametrize("rehearsal", [False, True])
def test_a_pod_gets_what_a_local_host_gets(rehearsal):
    job = tpu_job(dataService="photos", rehearsal=rehearsal)
    variables = environment(pod_spec(build_job(job))["containers"][0])
    on_host_one = {name: "1" if value == INDEX else value for name, value in variables.items()}

    assert host_environment(gang_of(job), 1).items() <= on_host_one.items()
    assert variables["FEEDLINE_SERVICE"] == "photos.ml.svc:5050"
    assert ("JAX_PLATFORMS" in variables) == rehearsal


def test_the_service_publishes_the_hosts_names_before_they_are_ready():
    job, service = build_job(tpu_job()), build_service(tpu_job())
    assert (job["metadata"]["name"], job["spec"]["completionMode"]) == ("resnet-0", "Indexed")
    assert service["metadata"]["name"] == pod_spec(job)["subdomain"] == "resnet-hosts"
    assert (service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]) == ("None", True)
    assert service["spec"]["selector"].items() <= job["spec"]["template"]["metadata"]["labels"].items()


def test_no_host_is_restarted_alone():
    job = build_job(tpu_job())
    assert (job["spec"]["backoffLimit"], pod_spec(job)["restartPolicy"]) == (0, "Never")


def test_a_rehearsal_asks_for_no_tpu():
    spec = pod_spec(build_job(tpu_job(rehearsal=True)))
    assert not spec.keys() & {"nodeSelector", "tolerations"}
    assert "resources" not in spec["containers"][0]


@pytest.mark.parametrize(
    ("names", "chosen"), [(["proxy", "trainer"], "trainer"), (["main", "proxy"], "main")]
)
def test_one_container_gets_the_chips_and_the_environment(names, chosen):
    job = job_with(*({"name": name} for name in names), initContainers=[{"name": "fetch"}])
    spec = pod_spec(build_job(job))
    (trainer,) = spec["containers"]
    assert trainer["name"] == chosen
    assert trainer.keys() >= {"env", "resources"}
    assert spec["initContainers"] == [{"name": "fetch"}, {"name": "proxy", "restartPolicy": "Always"}]


@pytest.mark.parametrize(("grace", "delay"), [(None, 3), (60, 3), (1, 1), (0, None)])
def test_the_stop_is_delayed_within_the_grace_period(grace, delay):
    job = job_with({"name": "trainer"}, terminationGracePeriodSeconds=grace)
    (trainer,) = pod_spec(build_job(job))["containers"]
    assert trainer.get("lifecycle") == (delay and {"preStop": {"sleep": {"seconds": delay}}})


def test_a_trainers_own_stop_hook_stays():
    hooks = {"preStop": {"exec": {"command": ["save"]}}}
    (trainer,) = pod_spec(build_job(job_with({"name": "trainer", "lifecycle": hooks})))["containers"]
    assert trainer["lifecycle"] == hooks


def test_a_field_in_snake_case_is_left_for_the_api_server_to_refuse():
    spec = pod_spec(build_job(job_with({"name": "trainer"}, restart_policy="OnFailure")))
    assert (spec["restart_policy"], spec["restartPolicy"]) == ("OnFailure", "Never")


def test_the_users_settings_stay_except_those_that_would_break_the_slice():
    trainer = {
        "name": "trainer",
        "env": [{"name": "FEEDLINE_JOB", "value": "run-$(FEEDLINE_RANK)"}],
        "resources": {"limits": {"memory": "1Gi", "google.com/tpu": 1}},
    }
    spec = pod_spec(build_job(job_with(trainer, subdomain="mine", tolerations=[{"key": "spot"}])))

    assert spec["containers"][0]["env"][-1] == trainer["env"][0]
    assert spec["containers"][0]["resources"]["limits"] == {"memory": "1Gi", "google.com/tpu": "4"}
    assert [each["key"] for each in spec["tolerations"]] == ["spot", "google.com/tpu"]
    assert spec["subdomain"] == "resnet-hosts"
