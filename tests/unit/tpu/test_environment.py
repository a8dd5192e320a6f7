import pytest

from feedline.errors import ConfigError
from feedline.tpu import Gang, Resolver, coordinator_environment, host_environment


def gang(addresses="j-0-{0..1}.s:8000", **fields):
    return Gang(addresses=addresses, name="j", **fields)


def theirs(environment):
    return {name: value for name, value in environment.items() if not name.startswith("FEEDLINE_")}


def test_a_jax_host_learns_its_rank_its_peers_and_its_service():
    two_slices = gang(
        "j-{0..1}-{0..1}.s:8000", slices=2, service="photos:5050", job_name="learner", attempt=3
    )
    environment = host_environment(two_slices, 2)
    assert environment == {
        "FEEDLINE_ATTEMPT": "3",
        "FEEDLINE_HOSTS": "j-{0..1}-{0..1}.s:8000",
        "FEEDLINE_JOB": "j",
        "FEEDLINE_JOB_NAME": "learner",
        "FEEDLINE_RANK": "2",
        "FEEDLINE_SERVICE": "photos:5050",
        "FEEDLINE_WORLD_SIZE": "4",
        "JAX_COORDINATOR_PORT": "8000",
        "MEGASCALE_COORDINATOR_ADDRESS": "j-0-0.s",
        "MEGASCALE_NUM_SLICES": "2",
        "MEGASCALE_SLICE_ID": "1",
        "TPU_WORKER_HOSTNAMES": "j-1-0.s,j-1-1.s",
        "TPU_WORKER_ID": "0",
    }
    assert Resolver.from_environment(environment).cluster_spec == two_slices.resolver.cluster_spec


def test_pytorch_on_tpus_gets_no_ranks_that_would_count_pods():
    assert theirs(host_environment(gang(framework="pytorch"), 1)) == {
        "PET_MASTER_ADDR": "j-0-0.s",
        "PET_MASTER_PORT": "8000",
        "PET_NNODES": "2",
        "PET_NODE_RANK": "1",
        "PJRT_DEVICE": "TPU",
        "TPU_WORKER_HOSTNAMES": "j-0-0.s,j-0-1.s",
        "TPU_WORKER_ID": "1",
    }


def test_tensorflows_coordinator_and_servers_get_different_variables():
    tensorflow = gang(framework="tensorflow")
    assert theirs(host_environment(tensorflow, 1)).keys() == {"TPU_WORKER_HOSTNAMES", "TPU_WORKER_ID"}
    coordinator = coordinator_environment(tensorflow)
    assert (coordinator["FEEDLINE_RANK"], coordinator["FEEDLINE_WORLD_SIZE"]) == ("0", "1")
    assert theirs(coordinator) == {
        "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS": "grpc://j-0-0.s:8000,grpc://j-0-1.s:8000",
        "TPU_LOAD_LIBRARY": "0",
    }


def test_tensorflow_on_one_host_is_local_and_left_to_the_driver():
    environment = host_environment(gang("j-0-0.s:8000", framework="tensorflow"), 0)
    assert not theirs(environment)
    assert Resolver.from_environment(environment).target == "local"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_coordinator_on_loopback_listens_nowhere_else(host):
    assert host_environment(gang(f"{host}:41234"), 0)["JAX_COORDINATOR_BIND_ADDRESS"] == f"{host}:41234"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"addresses": ""}, "at least one host"),
        ({"slices": 3}, "2 hosts do not make 3 equal slices"),
        ({"slices": 2, "framework": "tensorflow"}, "one slice"),
        ({"job_name": "a/b"}, "a job name is"),
    ],
)
def test_an_impossible_gang_is_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        gang(**fields)


@pytest.mark.parametrize("rank", [-1, 2])
def test_a_host_outside_the_gang_is_refused(rank):
    with pytest.raises(ConfigError, match=f"no host {rank} in a gang of 2"):
        host_environment(gang(), rank)
