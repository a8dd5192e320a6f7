"""Resident memory of a reader and its worker over an epoch, with a trainer that stalls half-way."""

import argparse
import time
from collections.abc import Iterator
from typing import Literal

import psutil

import feedline as fl
from benchmarks import harness
from benchmarks.workloads import IMAGE_BYTES

BATCH = 128
STEP_MB = IMAGE_BYTES * BATCH / 1e6


def profile(transport: Literal["auto", "tcp"], steps: int, stall: float) -> dict[str, list[float]]:
    params = {"size": steps * BATCH, "row_bytes": IMAGE_BYTES, "rows_per_step": BATCH}
    with (
        harness.local_service() as service,
        fl.Loader("numbered", service=service.address, params=params, transport=transport) as loader,
    ):
        (worker,) = psutil.Process(service.worker_pids[0]).children()
        processes = {"reader": psutil.Process(), "worker": worker}
        samples: dict[str, list[float]] = {name: [] for name in processes}

        def sample() -> None:
            for name, process in processes.items():
                samples[name].append(process.memory_info().rss / 1e6)

        for index, batch in enumerate(loader, 1):
            harness.touch(batch["pixels"])
            # The first stall fills the prefetch window, so that any later growth is a leak.
            if index in (steps // 10, steps // 2):
                time.sleep(stall / 10 if index == steps // 10 else stall)
            if index in (steps // 5, steps // 2, steps):
                sample()
    return samples


def rows(steps: int, stall: float) -> Iterator[list[str]]:
    transports: dict[str, Literal["auto", "tcp"]] = {"TCP": "tcp", "shared memory": "auto"}
    for label, transport in transports.items():
        for name, samples in profile(transport, steps, stall).items():
            flat = harness.verdict(max(samples) - samples[0] <= 2.1 * STEP_MB, "within two steps")
            yield [f"{name}, {label}", *(f"{megabytes:.0f}" for megabytes in samples), flat]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--stall", type=float, default=10, help="seconds")
    options = parser.parse_args()
    title = (
        f"Resident MB over an epoch of {options.steps * STEP_MB / 1000:.0f} GB, in steps of {STEP_MB:.0f} MB"
    )
    columns = ["Process", "At 20%", f"At 50%, after a stall of {options.stall:g} s", "At the end", "Flat"]
    harness.print_table(title, columns, rows(options.steps, options.stall))


if __name__ == "__main__":
    main()
