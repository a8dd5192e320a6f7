"""What is special about a GPU: work that runs late, on streams, in memory that is reused."""

import ast
import importlib
import inspect
import re
import sys
from functools import reduce

import numpy as np
import pytest

import feedline as fl
from feedline.devices import cupy_backend
from feedline.devices.copies import copy_to, to_device, to_host
from feedline.devices.device import HOST
from feedline.devices.handle import TensorHandle
from feedline.devices.lookup import find_device
from tests.support.gpus import load_simulator

ONES = np.ones(1000, np.float32)


def test_a_download_waits_for_the_kernels_that_make_its_source(simulated_cupy):
    gpu = find_device("cuda:1")
    with simulated_cupy.cuda.Device(1), simulated_cupy.cuda.Stream():
        result = simulated_cupy.slow_copy(to_device(ONES, gpu), 0.2)
        handle = copy_to(TensorHandle(gpu, result), HOST)
    assert np.array_equal(handle.wait(), ONES)


def test_an_upload_does_not_overwrite_memory_that_a_queued_kernel_still_reads(simulated_cupy):
    gpu = find_device("cuda")
    batch = to_device(ONES, gpu)
    address, result = batch.data.ptr, simulated_cupy.slow_copy(batch, 0.2)
    del batch
    while (following := to_device(2 * ONES, gpu)).data.ptr != address:
        pass  # the copy thread let go of the first batch a moment late
    assert np.array_equal(result.get(), ONES)
    assert np.array_equal(following.get(), 2 * ONES)


def test_a_copy_overlaps_kernels_that_were_queued_after_it_began(simulated_cupy):
    gpu, compute = find_device("cuda"), simulated_cupy.cuda.get_current_stream()
    to_device(ONES, gpu)
    assert [(stream is compute, stream.non_blocking) for _, stream, _ in simulated_cupy.copies] == [
        (False, True)
    ]


def test_pinned_buffers_are_reused_and_never_before_their_copy_ends(simulated_cupy, monkeypatch):
    monkeypatch.setattr(cupy_backend, "PIECE_BYTES", 1024)
    array = np.arange(10_000, dtype=np.int32)
    for _ in range(3):
        assert np.array_equal(to_device(array, find_device("cuda")).get(), array)
    assert (len(simulated_cupy.copies), len(simulated_cupy.pinned_pool.blocks)) == (
        120,
        cupy_backend.PINNED_BUFFERS,
    )


def test_downloads_keep_their_own_pinned_memory(cupy):
    gpu = find_device("cuda")
    held = [to_host(TensorHandle(gpu, to_device(ONES * n, gpu)[::2])) for n in range(5)]
    assert [set(array) for array in held] == [{n} for n in range(5)]


def test_a_copy_from_one_gpu_to_another(simulated_cupy):
    first = copy_to(TensorHandle(HOST, ONES), find_device("/job:worker/replica:0/task:3/device:GPU:0"))
    second = copy_to(first, find_device("cuda:1")).wait()
    assert (second.device.id, second.get().tolist()) == (1, ONES.tolist())


def test_what_is_missing_is_named(simulated_cupy, monkeypatch):
    with pytest.raises(fl.DeviceError, match="no GPU cuda:2: this process sees 2"):
        find_device("cuda:2")
    monkeypatch.setattr(simulated_cupy, "GPUS", 0)
    with pytest.raises(fl.DeviceError, match=r"there is no GPU \(CUDA error 100"):
        find_device("cuda")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(fl.DeviceError, match="CuPy is not installed"):
        find_device("cuda")


# --- The simulator, and so the back end, against the real CuPy. None of this needs a GPU.


def real_parameters(function):
    """Cython's functions have their signature only in the first line of their docstring."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        declared = re.match(r"[\w.]+\((.*?)\)", function.__doc__)[1]
        return [part.partition("=")[0].split()[-1] for part in declared.split(",") if part]


def names_used_by_the_back_end():
    """Every `cupy.a.b` in its source, through the aliases that it makes."""
    source = ast.unparse(ast.parse(inspect.getsource(cupy_backend))).replace("self._cupy", "cupy")
    aliases = {"cupy": "", "cuda": "cuda.", "runtime": "cuda.runtime.", "random": "random."}
    chains = [ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    roots = [chain.partition(".") for chain in chains if "(" not in chain]
    return {aliases[root] + rest for root, _, rest in roots if root in aliases}


METHODS = [
    "cuda.Stream.record",
    "cuda.Stream.wait_event",
    "cuda.Event.synchronize",
    "cuda.memory.MemoryPool.free_all_blocks",
    "random.RandomState.seed",
]


def test_the_search_for_names_finds_them():
    assert {"empty", "cuda.runtime.memcpyAsync", "random.set_random_state"} < names_used_by_the_back_end()


@pytest.mark.parametrize("name", sorted(names_used_by_the_back_end()) + METHODS)
def test_every_call_has_the_real_cupys_signature(name):
    real, ours = (
        reduce(getattr, name.split("."), cupy) for cupy in (importlib.import_module("cupy"), load_simulator())
    )
    if isinstance(ours, int):
        assert ours == real
    elif callable(ours) and not name.endswith("Error"):
        assert list(inspect.signature(ours).parameters) == real_parameters(real)
