import pytest

from feedline.errors import ConfigError
from feedline.tpu import Resolver, reader_device

LOCAL = "/replica:0/task:0/device:CPU:0"


@pytest.mark.parametrize("hosts", [["a:1", "b:2"], "a:1,b:2", "grpc://a:1,grpc://b:2"])
def test_a_cluster_has_the_configured_job_name(hosts):
    resolver = Resolver(hosts, job_name="learner")
    assert (resolver.master, resolver.job_name) == ("grpc://a:1", "learner")
    assert resolver.cluster_spec == {"learner": ["a:1", "b:2"]}
    assert resolver.target == "grpc://a:1,grpc://b:2"
    assert resolver.host_device(1) == "/job:learner/task:1/device:CPU:0"


@pytest.mark.parametrize("arguments", [{}, {"master": "local"}, {"master": "", "hosts": "a:1"}])
def test_a_local_master_has_no_job_name_and_one_device(arguments):
    resolver = Resolver(job_name="learner", **arguments)
    assert (resolver.job_name, resolver.cluster_spec, resolver.target) == (None, {}, "local")
    assert resolver.host_device(3) == LOCAL


def test_a_master_with_no_cluster_names_its_hosts_as_their_servers_do():
    resolver = Resolver(master="grpc://a:1", job_name="learner")
    assert (resolver.job_name, resolver.cluster_spec, resolver.target) == (None, {}, "grpc://a:1")
    assert resolver.host_device(3) == "/job:tpu_worker/task:3/device:CPU:0"


def test_ranges_expand_in_rank_order():
    assert Resolver("j-{0..1}-{9..10}.s:1,z:2").hosts == (
        *("j-0-9.s:1", "j-0-10.s:1", "j-1-9.s:1", "j-1-10.s:1"),
        "z:2",
    )


def test_a_reader_is_named_by_its_environment(monkeypatch):
    monkeypatch.setenv("FEEDLINE_JOB_NAME", "learner")
    monkeypatch.delenv("FEEDLINE_HOSTS", raising=False)
    assert reader_device(1) == LOCAL
    monkeypatch.setenv("FEEDLINE_HOSTS", "a:1,b:1")
    assert reader_device(1) == "/job:learner/task:1/device:CPU:0"
    monkeypatch.setenv("FEEDLINE_HOSTS", "a")
    with pytest.raises(ConfigError, match=r"FEEDLINE_HOSTS.*not 'a'"):
        reader_device(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hosts": "a:1,"}, "not ''"),
        ({"hosts": "a:1, b:1"}, "not ' b:1'"),
        ({"hosts": "[::1]:80"}, "IPv4"),
        ({"hosts": "a:0"}, "not 'a:0'"),
        ({"hosts": "a{3..1}:1"}, "must count up"),
        ({"hosts": "a{0..999999999}-{0..999999999}:1"}, "at most 65536 hosts"),
        ({"job_name": "a;b"}, "not 'a;b'"),
        ({"job_name": "a\n"}, "a job name is"),
        ({"job_name": "a" * 64}, "63 at most"),
    ],
)
def test_what_a_framework_would_misread_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Resolver(**arguments)
