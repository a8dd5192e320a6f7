import json

import pytest

from feedline_operator.dataservice.code import build_code_copy
from feedline_operator.dataservice.deployments import build_dispatcher, build_workers
from feedline_operator.dataservice.services import build_services
from tests.unit.operator.resources import CONFIG, data_service, pod_spec


def worker_container(code_copy=None, **spec):
    return pod_spec(build_workers(data_service(**spec), CONFIG, code_copy))["containers"][0]


def test_every_child_is_named_labelled_and_owned():
    service = data_service()
    children = [
        build_dispatcher(service, CONFIG),
        build_workers(service, CONFIG, None),
        *build_services(service),
    ]

    assert [
        (each["kind"], each["metadata"]["name"], each["metadata"]["labels"]["app.kubernetes.io/component"])
        for each in children
    ] == [
        ("Deployment", "photos-dispatcher", "dispatcher"),
        ("Deployment", "photos-workers", "worker"),
        ("Service", "photos", "dispatcher"),
        ("Service", "photos-profiler", "dispatcher"),
        ("Service", "photos-workers", "worker"),
    ]
    for each in children:
        (owner,) = each["metadata"]["ownerReferences"]
        assert (owner["uid"], owner["controller"]) == ("uid-of-photos", True)
        assert each["metadata"]["labels"]["feedline.dev/data-service"] == "photos"


def test_each_service_selects_one_deployment_and_its_ports():
    service = data_service()
    templates = [
        deployment["spec"]["template"]
        for deployment in (build_dispatcher(service, CONFIG), build_workers(service, CONFIG, None))
    ]
    for spec in (each["spec"] for each in build_services(service)):
        (template,) = (
            each for each in templates if spec["selector"].items() <= each["metadata"]["labels"].items()
        )
        listening = {port["containerPort"] for port in template["spec"]["containers"][0]["ports"]}
        assert {port["targetPort"] for port in spec["ports"]} <= listening
    assert [each["spec"].get("clusterIP") for each in build_services(service)] == [None, None, "None"]


def test_the_workers_command_line():
    container = worker_container(
        "photos-code-1",
        workers={"processes": 3},
        pipelines=[
            {"name": "train", "entrypoint": "pipelines:train", "args": {"root": "/data", "limit": None}},
            {"name": "eval", "entrypoint": "a.b:evaluate"},
        ],
    )
    assert container["command"] + container["args"] == [
        "feedline",
        "worker",
        "--host=0.0.0.0",
        "--port=5051",
        "--http-port=5080",
        "--dispatcher=photos.ml.svc:5050",
        "--data-port=5052",
        "--advertise-host=$(POD_IP)",
        "--drain-timeout=20",
        "--processes=3",
        "--pipeline=train=pipelines:train",
        '--args=train={"limit": null, "root": "/data"}',
        "--pipeline=eval=a.b:evaluate",
        "--path=/feedline/code",
    ]


def test_with_the_profiler_off_it_has_no_service_and_both_servers_are_told():
    def flagged(service):
        deployments = (build_dispatcher(service, CONFIG), build_workers(service, CONFIG, None))
        return ["--no-profiler" in pod_spec(each)["containers"][0]["args"] for each in deployments]

    off = data_service(profiler={"enabled": False})
    assert [each["metadata"]["name"] for each in build_services(off)] == ["photos", "photos-workers"]
    assert flagged(off) == [True, True]
    assert flagged(data_service()) == [False, False]


def test_the_kubelet_finds_nothing_to_expand_in_args():
    pipelines = [{"name": "train", "entrypoint": "a:b", "args": {"text": "$(HOME) $$"}}]
    argument = worker_container(pipelines=pipelines)["args"][-1]
    assert json.loads(argument.removeprefix("--args=train=")) == {"text": "$$(HOME) $$$$"}


def test_the_image_is_the_specs_or_else_the_operators():
    assert worker_container()["image"] == "default-worker:1"
    assert worker_container(image="mine:2")["image"] == "mine:2"


def test_a_users_resources_replace_the_default_requests():
    limits = {"limits": {"cpu": "8"}}
    template = {"spec": {"containers": [{"name": "worker", "resources": limits}]}}
    assert worker_container()["resources"].keys() == {"requests"}
    assert worker_container(workers={"template": template})["resources"] == limits


def test_a_template_cannot_take_a_pod_out_of_its_deployment():
    template = {"metadata": {"labels": {"team": "vision", "feedline.dev/data-service": "other"}}}
    spec = build_workers(data_service(workers={"template": template}), CONFIG, None)["spec"]
    labels = spec["template"]["metadata"]["labels"]
    assert spec["selector"]["matchLabels"].items() <= labels.items()
    assert labels["team"] == "vision"


def test_scaling_leaves_the_pods_as_they_are():
    small, large = (build_workers(data_service(workers={"replicas": n}), CONFIG, None) for n in (0, 9))
    assert (small["spec"]["replicas"], large["spec"]["replicas"]) == (0, 9)
    assert small["spec"]["template"] == large["spec"]["template"]


def test_a_code_copy_is_named_by_its_files_alone():
    def name(**source):
        return build_code_copy(data_service(), source)["metadata"]["name"]

    files = {"a.py": "1", "b.py": "2"}
    assert name(data=files) == name(data=dict(reversed(files.items())), metadata={"resourceVersion": "9"})
    assert name(data=files) != name(data=files | {"a.py": "3"})
    assert name(data=files) != name(data=files, binaryData={"table.bin": "AA=="})


def test_gpu_workers_alone_get_the_gpus_the_toleration_and_the_gpu_image():
    service = data_service(workers={"gpus": 2})
    workers, dispatcher = (
        pod_spec(build_workers(service, CONFIG, None)),
        pod_spec(build_dispatcher(service, CONFIG)),
    )

    assert workers["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists"}]
    assert workers["containers"][0]["image"] == "default-gpu-worker:1"
    assert workers["containers"][0]["resources"] == {
        "requests": {"cpu": "100m", "memory": "256Mi", "nvidia.com/gpu": "2"},
        "limits": {"nvidia.com/gpu": "2"},
    }
    assert dispatcher == pod_spec(build_dispatcher(data_service(), CONFIG))
    assert "nvidia" not in json.dumps(build_workers(data_service(), CONFIG, None))
    assert worker_container(image="mine:2", workers={"gpus": 2})["image"] == "mine:2"


def test_a_users_resources_keep_the_gpus():
    template = {"spec": {"containers": [{"name": "worker", "resources": {"limits": {"cpu": "8"}}}]}}
    assert worker_container(workers={"gpus": 1, "template": template})["resources"] == {
        "requests": {"nvidia.com/gpu": "1"},
        "limits": {"cpu": "8", "nvidia.com/gpu": "1"},
    }


@pytest.mark.parametrize(
    ("workers", "flags"),
    [({}, []), ({"gpus": 2}, ["--processes=4"]), ({"gpus": 2, "processes": 1}, ["--processes=1"])],
)
def test_gpus_decide_the_processes_unless_the_spec_does(workers, flags):
    assert [each for each in worker_container(workers=workers)["args"] if "--processes" in each] == flags
