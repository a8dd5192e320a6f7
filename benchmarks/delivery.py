"""Delivery from one worker process to one reader, beside raw TCP, raw TLS and memcpy in the same run."""

import itertools
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import feedline as fl
from benchmarks import harness, limits, raw_tls
from benchmarks.workloads import IMAGE_BYTES


class Case(NamedTuple):
    name: str
    row_bytes: int
    rows_per_step: int
    transport: Literal["auto", "tcp"]
    shuffle: bool = False
    target: float | None = None
    tls: bool = False


CASES = [
    Case("19 MB, TCP", IMAGE_BYTES, 128, "tcp", target=0.7),
    Case("19 MB, shared memory", IMAGE_BYTES, 128, "auto", target=0.7),
    Case("64 KiB, TCP", 1024, 64, "tcp", target=0.7),
    Case("1 KiB, TCP", 64, 16, "tcp"),
    Case("19 MB, TCP, shuffled", IMAGE_BYTES, 128, "tcp", shuffle=True),
    Case("19 MB, shared memory, shuffled", IMAGE_BYTES, 128, "auto", shuffle=True),
    Case("64 KiB, TCP, shuffled", 1024, 64, "tcp", shuffle=True),
    Case("19 MB, TLS", IMAGE_BYTES, 128, "tcp", tls=True),
    Case("19 MB, shared memory, TLS", IMAGE_BYTES, 128, "auto", tls=True),
    Case("64 KiB, TLS", 1024, 64, "tcp", tls=True),
]


def measure(case: Case, service: str, tls_dir: str, seconds: float, rounds: int) -> list[str]:
    limit_name, limit = ("raw TCP", limits.raw_tcp) if case.transport == "tcp" else ("memcpy", limits.memcpy)
    if case.tls and case.transport == "tcp":
        limit_name, limit = "raw TLS", partial(raw_tls.stream, tls_dir)
    params = {"row_bytes": case.row_bytes, "rows_per_step": case.rows_per_step, "shuffle": case.shuffle}
    with (
        limit(case.row_bytes, case.rows_per_step) as raw,
        fl.Loader(
            "ready", service=service, params=params, repeat=True, transport=case.transport, tls_dir=tls_dir
        ) as loader,
    ):
        ours = iter(loader)
        rates = harness.interleave(
            {"limit": lambda: harness.rate(raw, seconds), "ours": lambda: harness.rate(ours, seconds)}, rounds
        )

    def speed(steps_per_second: list[float]) -> str:
        median = statistics.median(steps_per_second)
        return f"{median:,.0f}/s, {median * case.row_bytes * case.rows_per_step / 1e9:.1f} GB/s"

    ratios = [mine / theirs for mine, theirs in zip(rates["ours"], rates["limit"], strict=True)]
    target = (
        harness.verdict(statistics.median(ratios) >= case.target, str(case.target)) if case.target else ""
    )
    return [
        case.name,
        speed(rates["ours"]),
        f"{limit_name} {speed(rates['limit'])}",
        harness.spread(ratios),
        target,
    ]


def rows(cases: list[Case], seconds: float, rounds: int) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as certificates:
        raw_tls.write_certificates(Path(certificates))
        for tls, group in itertools.groupby(cases, lambda case: case.tls):
            tls_dir = certificates if tls else ""
            with fl.LocalService({"ready": "benchmarks.workloads:ready"}, 1, tls_dir=tls_dir) as service:
                for case in group:
                    yield measure(case, service.address, tls_dir, seconds, rounds)


def main() -> None:
    options = harness.timing_options(__doc__, seconds=1.0, rounds=5)
    cases = [case for case in CASES if options.only in case.name]
    columns = ["Step", "Feedline", "Limit", "Ratio", "Target"]
    harness.print_table("Delivery", columns, rows(cases, options.seconds, options.rounds))


if __name__ == "__main__":
    main()
