"""TensorFlow's own debugger library reads what workers and `feedline debug` publish."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import feedline as fl
from tests.support import pipelines
from tests.support.compare import frozen
from tests.support.servers import feedline

SPIKING = "tests.support.pipelines:spiking"


@pytest.fixture(scope="module")
def debug_data():
    from tensorflow.python.debug.lib import debug_data

    return debug_data


def tensor(dump, node, slot=0):
    (value,) = dump.get_tensors(node, slot, "DebugIdentity")
    return value


def test_a_worker_dumps_each_run_with_its_metadata_first(debug_data, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_DEBUG_URLS", f"file://{tmp_path}")
    monkeypatch.setenv("FEEDLINE_DEBUG_WATCH", "map(photo) collate")
    with (
        fl.LocalService({"train": SPIKING}, workers=1) as service,
        fl.Loader("train", service=service.address) as loader,
    ):
        loader.set_epoch(1)
        batches = list(loader)
    expected = fl.Loader(pipelines.spiking())
    expected.set_epoch(1)
    assert frozen(batches) == frozen(list(expected))

    dumps = [debug_data.DebugDumpDir(str(*tmp_path.glob(f"train/epoch1-step{n}-rank0-*"))) for n in range(6)]
    assert [dump.core_metadata.global_step for dump in dumps] == list(range(6, 12))
    assert len({dump.core_metadata.session_run_index for dump in dumps}) == 6
    assert dumps[0].core_metadata[1:] == (1, 0, ["records"], ["map_photo", "collate"], ["train"])

    dump, batch = dumps[2], batches[2]
    assert {node.partition("/")[0] for node in dump.nodes()} == {"records", "map_photo", "collate"}
    assert tensor(dump, "records").tolist() == batch["id"].tolist()
    assert tensor(dump, "collate/image").tobytes() == batch["image"].tobytes()
    assert tensor(dump, "map_photo/image").max() == batch["id"].max()
    assert [name.decode() for name in tensor(dump, "collate/name")] == batch["name"]
    assert tensor(dump, "map_photo/raw")[0] == b"x\0" * batch["id"][0]
    # Ragged, so each row has a slot. The field's name, "../../up", led nowhere.
    assert len(tensor(dump, "map_photo/up", slot=3)) == batch["id"][3]

    (metadata,) = tmp_path.glob("train/epoch1-step2-*/_tfdbg_core_metadata_*")
    assert int(metadata.name.rpartition("_")[2]) <= min(datum.timestamp for datum in dump.dumped_tensor_data)


def test_feedline_debug_dumps_every_stage_of_every_rank(debug_data, tmp_path):
    step = next(step.index for step in fl.Loader(pipelines.spiking()).steps() if 17 in step.data["id"])
    result = feedline("debug", SPIKING, f"--step={step}", "--world-size=2", f"--dump={tmp_path}")
    assert result.returncode == 0, result.stderr
    dump = debug_data.DebugDumpDir(str(tmp_path))
    assert sorted(dump.devices()) == [f"/job:feedline/replica:0/task:{rank}/device:CPU:0" for rank in (0, 1)]
    assert dump.find(debug_data.has_inf_or_nan, first_n=1)[0].node_name == "map_normalise/image"
    half = dump.get_tensors("map_lambda/half", 0, "DebugIdentity", device_name=dump.devices()[0])[0]
    assert (half.dtype.name, half.shape) == ("bfloat16", (4, 12, 16, 3))


def test_a_worker_streams_to_the_stock_listener(debug_data, monkeypatch):
    from tensorflow.python.debug.lib import debug_service_pb2_grpc, grpc_debug_server

    streams = []

    class Handler(grpc_debug_server.EventListenerBaseStreamHandler):
        def __init__(self):
            self.events = []
            streams.append(self.events)

        def on_core_metadata_event(self, event):
            self.events.append(json.loads(event.log_message.message))

        def on_value_event(self, event):
            self.events.append((event.summary.value[0].node_name, debug_data.load_tensor_from_event(event)))

    # Its own run_server() would listen on every interface.
    listener = grpc_debug_server.EventListenerBaseServicer(0, Handler)
    server = grpc.server(ThreadPoolExecutor(2))
    debug_service_pb2_grpc.add_EventListenerServicer_to_server(listener, server)
    monkeypatch.setenv("FEEDLINE_DEBUG_URLS", f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    try:
        with fl.LocalService(pipelines.entrypoints("pixels"), workers=1) as service:
            # 6 MiB, which is more than one message may hold.
            params = {"size": 8, "row_bytes": 3 << 19}
            with fl.Loader("pixels", service=service.address, params=params) as loader:
                batch = next(iter(loader))
    finally:
        server.stop(0).wait()
    metadata, *tensors = streams[0]
    assert (metadata["global_step"], metadata["output_names"]) == (0, ["source_dict", "collate"])
    assert np.array_equal(dict(tensors)["collate/image:0:DebugIdentity"], batch["image"])
