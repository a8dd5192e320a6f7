import sys

import ml_dtypes
import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

import feedline as fl
from tests.support.compare import frozen
from tests.support.servers import feedline
from tests.support.torch_pipelines import jittered


def test_code_that_draws_from_torch_gives_the_same_bytes_on_any_worker():
    with (
        fl.LocalService({"train": "tests.support.torch_pipelines:jittered"}, workers=2) as service,
        fl.Loader("train", service=service.address) as loader,
    ):
        batches = list(loader)
    assert frozen(batches) == frozen(list(fl.Loader(jittered())))
    assert batches[0]["half"].dtype == ml_dtypes.bfloat16
    assert np.allclose(batches[0]["half"].astype(np.float32), batches[0]["noise"], rtol=0.01)


def test_a_split_made_while_the_module_is_imported_is_the_same_on_every_worker(tmp_path, monkeypatch):
    (tmp_path / "splitting.py").write_text(
        "import time, torch, feedline as fl\n"
        "TRAIN, _ = torch.utils.data.random_split(range(100), [80, 20])\n"
        "train = lambda: fl.source(TRAIN).map(lambda record: time.sleep(0.005) or record)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with (
        fl.LocalService({"t": "splitting:train"}) as service,
        fl.Loader("t", service=service.address) as loader,
    ):
        assert list(loader) == list(fl.Loader(fl.load_pipeline("splitting:train")))


def test_a_loader_inside_a_dataloader_worker_warns(caplog, monkeypatch):
    monkeypatch.setattr("torch.utils.data.get_worker_info", lambda: "a worker")
    len(fl.Loader(fl.source([1])))
    assert "use num_workers=0" in caplog.text


def test_torchs_seed_for_a_record_is_the_same_in_every_release():
    assert list(fl.Loader(fl.source(range(2)).map(lambda _: torch.initial_seed()), seed=4)) == [
        7559302100091584706,
        3470798244178560403,
    ]


def test_the_trainers_own_generator_is_undisturbed():
    torch.manual_seed(1)
    expected = [torch.rand(1).item() for _ in range(10)]
    torch.manual_seed(1)
    assert [torch.rand(1).item() for _ in fl.Loader(jittered())] == expected


def test_a_map_style_dataset_works_as_it_is():
    dataset = Subset(TensorDataset(torch.arange(12.0).reshape(6, 2), torch.arange(6)), [5, 0, 2])
    for pure in (False, True):
        (batch,) = fl.Loader(fl.source(dataset, pure=pure).batch(3))
        assert frozen(batch) == frozen(
            (np.array([[10, 11], [0, 1], [4, 5]], np.float32), np.array([5, 0, 2]))
        )


TRAINER = """
import os, sys
import torch.distributed as dist
import feedline as fl

loader = fl.Loader("train")
rank = 1 - int(os.environ["FEEDLINE_RANK"])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
assert next(iter(loader)).tolist() == [2 * rank, 2 * rank + 1]
dist.barrier()
dist.destroy_process_group()
"""


def test_the_process_groups_rank_outranks_the_environment(tmp_path):
    result = feedline(
        *("local", "--pipeline=train=tests.support.pipelines:sized", '--args=train={"size": 8}', "--hosts=2"),
        *("--", sys.executable, "-c", TRAINER, str(tmp_path / "store")),
    )
    assert result.returncode == 0, result.stderr
