import pytest

from feedline.errors import ConfigError
from feedline.tpu import Gang, gang_environment, host_environment

PODS = ("resnet-0-0.resnet-hosts", "resnet-0-1.resnet-hosts")


def test_a_host_learns_its_rank_its_peers_and_its_service():
    gang = Gang(hosts=PODS, name="resnet", service="photos.ml.svc:5050")
    assert host_environment(gang, 1) == {
        "FEEDLINE_JOB": "resnet",
        "FEEDLINE_JOB_NAME": "worker",
        "FEEDLINE_HOSTS": "resnet-0-0.resnet-hosts:8482,resnet-0-1.resnet-hosts:8482",
        "FEEDLINE_RANK": "1",
        "FEEDLINE_SERVICE": "photos.ml.svc:5050",
        "FEEDLINE_WORLD_SIZE": "2",
        "JAX_COORDINATOR_PORT": "8482",
        "TPU_WORKER_HOSTNAMES": "resnet-0-0.resnet-hosts,resnet-0-1.resnet-hosts",
        "TPU_WORKER_ID": "1",
    }


def test_a_gang_with_no_service_names_none():
    assert "FEEDLINE_SERVICE" not in gang_environment(Gang(hosts=PODS, name="resnet"))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_coordinator_on_loopback_listens_nowhere_else(host):
    gang = Gang(hosts=(host, host), name="local", coordinator_port=41234)
    assert gang_environment(gang)["JAX_COORDINATOR_BIND_ADDRESS"] == f"{host}:41234"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hosts": ()}, "at least one host"),
        ({"hosts": ("a,b",)}, "not 'a,b'"),
        ({"hosts": ("a:80",)}, "with no port"),
        ({"hosts": ("",)}, "not ''"),
        ({"hosts": ("a",), "coordinator_port": 0}, "1 to 65535"),
    ],
)
def test_a_gang_that_jax_would_misread_is_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        Gang(name="bad", **fields)


@pytest.mark.parametrize("index", [-1, 2])
def test_a_host_outside_the_gang_is_refused(index):
    with pytest.raises(ConfigError, match=f"no host {index} in a gang of 2"):
        host_environment(Gang(hosts=PODS, name="resnet"), index)
