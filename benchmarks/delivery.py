"""Shuffled rows and TLS, from one worker process to one reader, beside the machine's limits."""

import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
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
    tls: bool = False


class Services(NamedTuple):
    plaintext: str
    tls: str
    tls_dir: str


CASES = [
    Case("19 MB, TCP, shuffled", IMAGE_BYTES, 128, "tcp", shuffle=True),
    Case("19 MB, shared memory, shuffled", IMAGE_BYTES, 128, "auto", shuffle=True),
    Case("64 KiB, TCP, shuffled", 1024, 64, "tcp", shuffle=True),
    Case("19 MB, TLS", IMAGE_BYTES, 128, "tcp", tls=True),
    Case("19 MB, shared memory, TLS", IMAGE_BYTES, 128, "auto", tls=True),
    Case("64 KiB, TLS", 1024, 64, "tcp", tls=True),
]


def measure(case: Case, services: Services, seconds: float, rounds: int) -> list[str]:
    limit_name, limit = ("raw TCP", limits.raw_tcp) if case.transport == "tcp" else ("memcpy", limits.memcpy)
    if case.tls and case.transport == "tcp":
        limit_name, limit = "raw TLS", partial(raw_tls.stream, services.tls_dir)
    params = {"row_bytes": case.row_bytes, "rows_per_step": case.rows_per_step, "shuffle": case.shuffle}
    read = partial(fl.Loader, "ready", params=params, repeat=True, transport=case.transport)
    with ExitStack() as stack:
        steps = {
            "limit": stack.enter_context(limit(case.row_bytes, case.rows_per_step)),
            "plaintext": iter(stack.enter_context(read(service=services.plaintext))),
        }
        if case.tls:
            steps["tls"] = iter(stack.enter_context(read(service=services.tls, tls_dir=services.tls_dir)))
        rates = harness.interleave(
            {name: partial(harness.rate, steps[name], seconds) for name in steps}, rounds
        )
    ours = rates["tls" if case.tls else "plaintext"]

    def speed(steps_per_second: list[float]) -> str:
        median = statistics.median(steps_per_second)
        return f"{median:,.0f}/s, {median * case.row_bytes * case.rows_per_step / 1e9:.1f} GB/s"

    ratios = harness.ratios(ours, rates["limit"])
    return [
        case.name,
        speed(ours),
        f"{limit_name} {speed(rates['limit'])}",
        harness.spread(ratios),
        harness.spread(harness.ratios(ours, rates["plaintext"])) if case.tls else "",
    ]


def rows(cases: list[Case], seconds: float, rounds: int) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as certificates:
        raw_tls.write_certificates(Path(certificates))
        serve = partial(fl.LocalService, {"ready": "benchmarks.workloads:ready"}, 1)
        with serve() as plaintext, serve(tls_dir=certificates) as tls:
            for case in cases:
                yield measure(case, Services(plaintext.address, tls.address, certificates), seconds, rounds)


def main() -> None:
    options = harness.timing_options(__doc__, seconds=1.0, rounds=5)
    cases = [case for case in CASES if options.only in case.name]
    columns = ["Step", "Feedline", "Limit", "Ratio", "Ratio to plaintext"]
    harness.print_table("Delivery", columns, rows(cases, options.seconds, options.rounds))


if __name__ == "__main__":
    main()
