"""How much of its time a trainer with a 20 ms step spends inside next(), with and without a device."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import feedline as fl
from benchmarks import harness
from benchmarks.workloads import IMAGE_BYTES

STEP_SECONDS = 0.02
TARGET = 0.01


def waiting_share(batches: Iterator[Any], steps: int) -> float:
    """The trainer sleeps, as a host does while its accelerator works."""
    waited, began = 0.0, time.perf_counter()
    for _ in range(steps):
        asked = time.perf_counter()
        batch = next(batches)  # also lets go of the last one
        waited += time.perf_counter() - asked
        time.sleep(STEP_SECONDS)
    del batch
    return waited / (time.perf_counter() - began)


def rows(steps: int, rounds: int) -> Iterator[list[str]]:
    with harness.local_service() as service:
        import jax
        import torch

        devices = {"NumPy": None, "PyTorch": torch.device("cpu"), "JAX": jax.devices("cpu")[0]}
        params = {"row_bytes": IMAGE_BYTES, "rows_per_step": 128}
        for name, device in devices.items():
            with fl.Loader(
                "ready", service=service.address, params=params, repeat=True, device=device
            ) as loader:
                batches = iter(loader)
                waiting_share(batches, steps // 2)
                shares = [waiting_share(batches, steps) for _ in range(rounds)]
            met = sorted(shares)[rounds // 2] < TARGET
            yield [f"19 MB, as {name}", harness.spread(shares, ".2%"), harness.verdict(met, f"{TARGET:.0%}")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    columns = ["Step", "Time inside next()", "Target"]
    harness.print_table("A trainer with a 20 ms step", columns, rows(options.steps, options.rounds))


if __name__ == "__main__":
    main()
