import threading
from contextlib import ExitStack

import grpc
import pytest

from feedline.wire import grpc_ports
from feedline.wire.address import LOOPBACK, Address
from feedline.wire.calls import CallPool
from feedline.wire.lobby import Lobby
from feedline.wire.rpc import open_channel
from tests.support.waiting import wait_for


def test_a_full_lobby_turns_out_the_oldest_who_is_still_there():
    lobby, out = Lobby(2, seconds=3600), []
    with ExitStack() as stays:
        with lobby.holding(lambda: out.append("prompt")):
            pass
        for name in "abcd":
            stays.enter_context(lobby.holding(lambda name=name: out.append(name)))
    assert out == ["a", "b"]


def test_a_lobby_turns_out_whoever_stays_too_long_also_after_it_was_empty():
    lobby = Lobby(2, seconds=0.01)
    for _ in range(2):
        out, before = threading.Event(), set(threading.enumerate())
        with lobby.holding(out.set):
            started = set(threading.enumerate()) - before
            assert out.wait(60)
        wait_for(lambda started=started: not any(each.is_alive() for each in started), "its thread to end")


@pytest.fixture
def serve():
    """Starts a gRPC port, whose one method waits until the test lets it go."""
    with ExitStack() as stack:
        running, go = [], threading.Event()

        def wait(request, context):
            running.append(request)
            go.wait()
            return request

        def start(width):
            port = grpc_ports.PlainPort(Address(LOOPBACK, 0))
            server = port.make_server(CallPool(width, "test"))
            methods = {"Wait": grpc.unary_unary_rpc_method_handler(wait)}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
            server.start()
            stack.callback(server.stop, 0)
            stack.callback(go.set)
            return lambda: stack.enter_context(open_channel(port.address)).unary_unary("/Test/Wait")

        yield start, running, go


def test_a_port_runs_some_calls_queues_more_and_refuses_the_rest(serve, monkeypatch):
    monkeypatch.setattr(grpc_ports, "MAX_CALLS", 5)
    start, running, go = serve
    connect = start(width=2)
    calls = [connect().future(b"x") for _ in range(6)]
    (refused,) = wait_for(lambda: [call for call in calls if call.done()], "a refusal")
    assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert wait_for(lambda: len(running) >= 2 and len(running), "calls to run") == 2
    go.set()
    assert [call.result(60) for call in calls if call is not refused] == [b"x"] * 5


def test_a_port_refuses_a_connection_past_its_most(serve, monkeypatch):
    monkeypatch.setattr(grpc_ports, "MAX_CONNECTIONS", 3)
    start, _, go = serve
    connect = start(width=1)
    go.set()
    assert [connect()(b"x", timeout=60) for _ in range(3)] == [b"x"] * 3
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        connect()(b"x", timeout=60)
