import http.server
import os
import subprocess
import sys
import threading

import pytest

import feedline as fl
from tests.support.servers import feedline

TRAINER = """
import os
import jax
from jax.experimental import multihost_utils
import feedline as fl

os.environ.update(RANK="0", WORLD_SIZE="1")
loader = fl.Loader("train")
jax.distributed.initialize()
assert multihost_utils.process_allgather(next(iter(loader))).tolist() == [[0, 1], [2, 3]]
"""


def test_a_bare_initialize_works_under_feedline_local_and_its_ranks_are_used():
    requests = []

    class StandIn(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), StandIn) as metadata:
        threading.Thread(target=metadata.serve_forever, daemon=True).start()
        result = feedline(
            *(
                "local",
                "--pipeline=train=tests.support.pipelines:sized",
                '--args=train={"size": 8}',
                "--hosts=2",
            ),
            *("--", sys.executable, "-c", TRAINER),
            env=os.environ | {"GCE_METADATA_IP": f"127.0.0.1:{metadata.server_port}"},
        )
        metadata.shutdown()
    assert result.returncode == 0, result.stderr
    assert requests == []


def test_each_hosts_slice_becomes_its_part_of_one_global_array():
    result = feedline(
        *("local", "--pipeline=train=tests.support.pipelines:noisy", "--hosts=2", "--workers=1"),
        *("--", sys.executable, "-m", "tests.support.jax_trainer"),
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"},
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("is satisfied") == 2


def test_an_id_that_jax_would_wrap_is_refused():
    import jax

    batches = iter(fl.Loader(fl.source([1, 2**40]).batch(1), device=jax.devices()[0]))
    assert next(batches).tolist() == [1]
    with pytest.raises(fl.DeviceError, match=r"step 1 of epoch 0 .* do not fit JAX's int32"):
        next(batches)


def test_64_bits_are_kept_where_the_trainer_has_asked_for_them():
    import jax

    huge = fl.source([1e300]).batch(1)
    with pytest.raises(fl.DeviceError, match="do not fit JAX's float32"):
        list(fl.Loader(huge, device=jax.devices()[0]))
    with jax.enable_x64(True):
        assert [batch.tolist() for batch in fl.Loader(huge, device=jax.devices()[0])] == [[1e300]]


def test_a_trainer_exits_cleanly_with_copies_under_way():
    script = """
import jax, numpy as np, feedline as fl
pipeline = fl.source({str(n): np.ones((64, 2), np.float32) for n in range(3000)}).batch(4)
next(iter(fl.Loader(pipeline, device=jax.devices()[0])))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
