"""The examples of docs/tfdata.md, as they are written."""

import json
import re

import tensorflow as tf

import feedline as fl
from tests.support.servers import ROOT

EXAMPLES = re.findall(r"```python\n# (Path .*?)\n(.*?)```", (ROOT / "docs/tfdata.md").read_text(), re.DOTALL)


def run(title, address, monkeypatch):
    monkeypatch.setenv("FEEDLINE_SERVICE", address)
    exec(dict(EXAMPLES)[title], {})


def test_paths_2_and_4(monkeypatch, tmp_path, capsys):
    with fl.LocalService({"train": "tests.support.tf_pipelines:pairs"}, workers=1) as local:
        run("Path 2", local.address, monkeypatch)
        assert capsys.readouterr().out == "(4,)\n" * 20
        monkeypatch.chdir(tmp_path)
        run("Path 4", local.address, monkeypatch)
    state = json.loads((tmp_path / "loader.json").read_text())
    assert (state["epoch"], state["finished"]) == (1, True)


def test_path_3(monkeypatch, capsys):
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    address = dispatcher.target.removeprefix("grpc://")
    worker = service.WorkerServer(service.WorkerConfig(address, heartbeat_interval_ms=100))
    try:
        run("Path 3, once", address, monkeypatch)
        run("Path 3, in the trainer", address, monkeypatch)
    finally:
        worker.stop()
        dispatcher.stop()
    assert capsys.readouterr().out == "(10, 3)\n" * 20
