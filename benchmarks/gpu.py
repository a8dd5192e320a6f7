"""On an NVIDIA GPU: the upload rate beside a bare pinned copy, and the stall beside PyTorch's loader."""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import feedline as fl
from benchmarks import harness
from benchmarks.stall import STEP_SECONDS
from benchmarks.workloads import IMAGE_BYTES, ready_array
from feedline.devices.copies import to_device
from feedline.devices.cupy_backend import load_cupy
from feedline.devices.lookup import find_device

ROWS = 128
RATE_TARGET = 0.9


def copy_rows(cupy: Any, seconds: float, rounds: int) -> Iterator[list[str]]:
    steps = list(ready_array(IMAGE_BYTES, ROWS).reshape(-1, ROWS * IMAGE_BYTES))
    size, runtime, stream = steps[0].nbytes, cupy.cuda.runtime, cupy.cuda.Stream(non_blocking=True)
    pinned, target = (
        np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size),
        cupy.empty((size,), np.uint8),
    )

    def bare_copy(_: np.ndarray) -> None:
        runtime.memcpyAsync(target.data.ptr, pinned.ctypes.data, size, runtime.memcpyHostToDevice, stream.ptr)
        stream.synchronize()

    gpu = find_device("cuda")
    copiers: dict[str, Callable[[np.ndarray], object]] = {
        "bare": bare_copy,
        "ours": lambda step: to_device(step, gpu),
    }
    rates = harness.interleave(
        {
            name: lambda copy=copy: harness.rate(itertools.cycle(steps), seconds, copy)
            for name, copy in copiers.items()
        },
        rounds,
    )
    ratios = [ours / bare for ours, bare in zip(rates["ours"], rates["bare"], strict=True)]
    speeds = [f"{statistics.median(rates[name]) * size / 1e9:.1f} GB/s" for name in ("ours", "bare")]
    yield [
        "19 MB",
        *speeds,
        harness.spread(ratios),
        harness.verdict(statistics.median(ratios) >= RATE_TARGET, str(RATE_TARGET)),
    ]


def stall_rows(torch: Any, device: Any, steps: int, rounds: int) -> Iterator[list[str]]:
    weights = torch.ones((2048, 2048) if device.type == "cuda" else (64, 64), device=device)

    def stall(batches: Iterator[Any]) -> float:
        """Milliseconds from asking for a batch until it is on the GPU."""
        waited = 0.0
        for _ in range(steps):
            asked = time.perf_counter()
            next(batches).to(device, non_blocking=True)
            if device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            waited += time.perf_counter() - asked
            deadline = time.perf_counter() + STEP_SECONDS
            while time.perf_counter() < deadline:  # real kernels, which the copies have to overlap
                (weights @ weights)[0, 0].item()
        return 1000 * waited / steps

    dataset = torch.from_numpy(ready_array(IMAGE_BYTES, ROWS)).view(-1, ROWS, IMAGE_BYTES)
    order = [index % len(dataset) for index in range(steps * (rounds + 1))]
    theirs = iter(
        torch.utils.data.DataLoader(
            dataset,
            batch_size=None,
            sampler=order,
            num_workers=1,
            pin_memory=device.type == "cuda",
            prefetch_factor=4,
        )
    )
    params = {"row_bytes": IMAGE_BYTES, "rows_per_step": ROWS}
    with (
        harness.local_service() as service,
        fl.Loader("ready", service=service.address, params=params, repeat=True, device=device) as loader,
    ):
        ours = iter(loader)
        stalls = harness.interleave(
            {"Feedline": lambda: stall(ours), "DataLoader, pin_memory": lambda: stall(theirs)}, rounds + 1
        )
    for name, (_warm_up, *values) in stalls.items():
        yield [name, harness.spread(values, ".3f")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of one measurement of a rate")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--torch-device", default="cuda")
    options = parser.parse_args()
    import torch

    try:
        cupy = load_cupy()
        device = torch.device(options.torch_device)
        find_device(device)
    except fl.DeviceError as error:
        sys.exit(f"This benchmark needs a GPU: {error}")
    columns = ["Step", "Feedline, from ordinary memory", "A bare copy from pinned memory", "Ratio", "Target"]
    harness.print_table("Host to device", columns, copy_rows(cupy, options.seconds, options.rounds))
    columns = ["Loader, with one worker", "Milliseconds a step"]
    harness.print_table(
        f"Stall on {device}", columns, stall_rows(torch, device, options.steps, options.rounds)
    )


if __name__ == "__main__":
    main()
