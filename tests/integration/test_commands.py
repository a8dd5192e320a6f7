import json
import os
import signal
import subprocess
import sys

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import feedline as fl
from tests.support import pipelines
from tests.support.servers import FEEDLINE, ROOT, feedline, status_of
from tests.support.waiting import wait_for, wait_until_gone

LOCAL = ["local", "--pipeline", "train=tests.support.pipelines:counting", "--workers", "1"]


def health(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
        return health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)


def test_both_servers_have_health_probes_and_reflection(servers):
    (worker,) = servers.start_workers(1)
    assert health(servers.address) == health(servers.status()["workers"][0]["address"]) == "SERVING"
    for server in (servers.dispatcher, worker):
        assert [server.get(path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 200, 404]
    assert json.loads(servers.dispatcher.get("/status")[1])["pipelines"] == ["train"]
    with grpc.insecure_channel(servers.address, [("grpc.enable_http_proxy", 0)]) as channel:
        assert "feedline.v1.Dispatcher" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_servers_listen_on_loopback_unless_told_otherwise(servers):
    (worker,) = servers.start_workers(1)
    for server in (servers.dispatcher, worker):
        listening = [c for c in psutil.Process(server.pid).net_connections("tcp") if c.status == "LISTEN"]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}


def test_a_worker_is_live_but_not_ready_until_a_dispatcher_has_it(servers):
    servers.dispatcher.process.terminate()
    assert servers.dispatcher.process.wait(30) == 0
    (worker,) = servers.start_workers(1, wait=False)
    worker.logged("no dispatcher answers")
    assert (worker.get("/healthz")[0], worker.get("/readyz")[0]) == (200, 503)
    servers.start_dispatcher()
    wait_for(lambda: worker.get("/readyz")[0] == 200, "readiness")


def test_status_shows_workers_and_readers_and_keeps_their_names_as_text(servers, monkeypatch):
    servers.start_workers(1, "counting")
    monkeypatch.setenv("FEEDLINE_JOB", "[red]a\x1b[2J")
    with fl.Loader("train", service=servers.address, repeat=True, rank=1, world_size=2) as loader:
        batches = iter(loader)

        def rates_show():
            [next(batches) for _ in range(5000)]
            status = servers.status()
            return all(each["steps_per_second"] for each in status["workers"] + status["readers"])

        wait_for(rates_show, "rates")
        document = json.loads(feedline("status", servers.address, "--json").stdout)
        table = feedline(
            "status", env=os.environ | {"FEEDLINE_SERVICE": servers.address, "COLUMNS": "120"}
        ).stdout
    ((worker,), (reader,)) = document["workers"], document["readers"]
    assert (worker["state"], worker["pipelines"]) == ("serving", ["train"])
    assert (reader["pipeline"], reader["rank"], reader["world_size"]) == ("train", 1, 2)
    assert worker["id"] in table
    assert "[red]a?[2J" in table


@pytest.mark.parametrize(("flags", "first"), [(["--json"], '"workers"'), ([], "No workers")])
def test_status_watch_outlives_the_dispatcher(servers, monkeypatch, flags, first):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as on a terminal
    monkeypatch.setenv("TERM", "xterm")
    watch = servers.start("status", servers.address, "--watch", *flags)
    watch.logged(first)
    servers.dispatcher.kill()
    watch.logged("no dispatcher answers")
    watch.process.send_signal(signal.SIGINT)
    assert watch.process.wait(30) == 0


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["status", "photos"], "an address is HOST:PORT"),
        (["local", "--pipeline", "train", "--", "true"], "--pipeline takes NAME=MODULE:FUNCTION"),
        ([*LOCAL, "--args", "train={a}", "--", "true"], "--args for 'train' must be JSON"),
        ([*LOCAL, "--args", "trian={}", "--", "true"], "args for 'trian', but the pipelines are: train"),
        ([*LOCAL, "--args", 'train={"x": 1}', "--", "true"], "cannot take the service's args"),
        ([*LOCAL, "--", "no-such-command"], "there is no such command"),
    ],
)
def test_a_bad_command_line_gets_one_clear_line(arguments, reason):
    result = feedline(*arguments)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert reason in line


def test_local_finds_modules_in_the_current_folder_and_gives_each_host_its_rank(tmp_path):
    (tmp_path / "mine.py").write_text("import feedline as fl\ntrain = lambda: fl.source('a b c d'.split())\n")
    trainer = "import feedline as fl, os; os.write(1, (''.join(fl.Loader('train')) + '\\n').encode())"
    local = ["local", "--pipeline=train=mine:train", "--hosts=2", "--"]
    result = subprocess.run(
        [sys.executable, "-P", *FEEDLINE[1:], *local, sys.executable, "-c", trainer],
        cwd=tmp_path,
        env=os.environ | {"RANK": "0", "WORLD_SIZE": "1"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, sorted(result.stdout.split())) == (0, ["ac", "bd"]), result.stderr


def test_local_stops_the_other_hosts_when_one_fails_and_returns_its_status():
    result = feedline(*LOCAL, "--hosts=2", "--", "sh", "-c", '[ "$FEEDLINE_RANK" = 1 ] && exit 7; sleep 600')
    assert result.returncode == 7
    assert "host 1 exited with status 7" in result.stderr


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name
)
def test_local_leaves_no_process_behind(servers, number):
    local = servers.start(*LOCAL, "--hosts=2", "--", "sh", "-c", "setsid sleep 600 & sleep 600")
    wait_for(lambda: [child.name() for child in local.children()].count("sleep") == 4, "the hosts")
    family = local.children()
    local.process.send_signal(number)
    assert local.process.wait(30) in (128 + number, -signal.SIGKILL)
    wait_until_gone(family)
    assert "Traceback" not in local.log


def test_after_ctrl_c_a_trainer_has_the_service_while_it_saves(servers):
    trainer = """
import time, feedline as fl
try:
    print("training", flush=True)
    time.sleep(600)
except KeyboardInterrupt:
    print("saved", fl.Loader("train", timeout=30).state_dict()["row"])
"""
    local = servers.start(*LOCAL, "--", sys.executable, "-c", trainer)
    local.logged("training\n")
    local.process.send_signal(signal.SIGINT)
    assert local.process.wait(60) == 130
    assert "saved 0" in local.log


def test_ctrl_c_ends_a_worker_and_its_processes_cleanly(servers):
    (worker,) = servers.start_workers(1, processes=2)
    family = worker.children()
    worker.signal_all(signal.SIGINT)
    assert worker.process.wait(30) == 0
    wait_until_gone(family)
    assert "Traceback" not in worker.log


def test_a_local_service_ends_with_its_killed_owner():
    script = (
        f"import feedline; s = feedline.LocalService({pipelines.entrypoints('counting')}); print(); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-u", "-c", script], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(family) == 5
    wait_until_gone(family)


def test_a_local_service_scales_and_closes():
    with fl.LocalService(pipelines.entrypoints("sized"), workers=0, args={"sized": {"size": 8}}) as service:
        for count in (2, 1):
            service.scale(count)
            assert sorted(w["pid"] for w in status_of(service.address)["workers"]) == sorted(
                service.worker_pids
            )
            assert len(service.worker_pids) == count
        with fl.Loader("sized", service=service.address) as loader:
            assert len(loader) == 2
        worker = psutil.Process(service.worker_pids[0])
        family = [worker, *worker.children()]
    wait_until_gone(family)
    with pytest.raises(fl.FeedlineError, match="closed"):
        service.scale(1)


def test_importing_feedline_loads_no_framework():
    script = "import sys; from feedline import *; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "feedline.client.loader" in loaded
    assert not loaded & {"jax", "torch", "tensorflow", "cupy", "pyarrow", "kubernetes", "kopf", "pydantic"}
