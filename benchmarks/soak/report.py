"""What a soak found, as tables."""

import sys

from benchmarks import harness
from benchmarks.soak.faults import KINDS
from benchmarks.soak.growth import Usage
from benchmarks.soak.run import Soak


def print_report(soak: Soak) -> None:
    trial, delivered, wanted = soak.trial, soak.delivered.total(), soak.settings.faults
    faults = ([kind.name, str(soak.delivered[kind.name])] for kind in KINDS)
    harness.print_table(f"Faults, with seed {trial.seed}", ["Fault", "Delivered"], faults)
    jobs = (
        [job.name, f"{job.checker.steps:,}", f"{job.checker.rows:,}", f"{job.longest_wait:.1f} s"]
        for job in soak.jobs
    )
    harness.print_table("Checked against the in-process run", ["Job", "Steps", "Rows", "Longest wait"], jobs)
    usage = (
        [name, *(f"{round(first, 1)} to {round(last, 1)}" for first, last in zip(before, after, strict=True))]
        for name, before in soak.before.items()
        if (after := soak.after.get(name))
    )
    harness.print_table("Growth over the second act", ["Process", *map(str.title, Usage._fields)], usage)
    print(
        f"\n{delivered:,} of {wanted:,} faults were delivered in {trial.elapsed:.0f} s; {soak.missed} "
        f"attempts missed. Servers were left to find {soak.holes_left_open} black holes by themselves."
    )
    if trial.violations:
        print("\nThe fault log:", *trial.log, "", *trial.violations, sep="\n", file=sys.stderr)
        print(f"FAILED with --seed {trial.seed} --faults {wanted}", file=sys.stderr)
    else:
        short = " The time bound cut the run short." if delivered < wanted else ""
        print(f"No record was lost, repeated or changed, and nothing hung or grew.{short}")
