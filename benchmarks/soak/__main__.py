"""Injects faults into a running service and checks every byte; then measures what a lost worker costs."""

import argparse
import sys
from pathlib import Path

from benchmarks.soak import delays, stock
from benchmarks.soak.checker import Violation
from benchmarks.soak.deck import LEAST_FAULTS
from benchmarks.soak.report import print_report
from benchmarks.soak.run import Settings, Soak


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=Settings.seed, help="chooses the faults and the data")
    parser.add_argument("--faults", type=int, default=Settings.faults, help="how many to deliver")
    parser.add_argument("--seconds", type=float, default=Settings.seconds, help="begin no fault after this")
    parser.add_argument("--patience", type=float, default=Settings.patience, help="seconds that make a hang")
    parser.add_argument("--log", type=Path, help="write the fault log here, even if all goes well")
    parser.add_argument("--only", choices=("faults", "delays", "stock"), help="run just this part")
    options = parser.parse_args(arguments)
    if options.faults < LEAST_FAULTS:
        parser.error(f"--faults must be at least {LEAST_FAULTS}, to have every kind")
    if not (options.seconds > 0 and options.patience > 0):
        parser.error("--seconds and --patience must be above zero")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if options.only in (None, "faults"):
        soak = Soak(Settings(options.seed, options.faults, options.seconds, options.patience))
        soak.run()
        print_report(soak)
        if options.log:
            options.log.write_text("\n".join(soak.trial.log) + "\n")
        if soak.trial.violations or soak.delivered.total() < options.faults:
            return 1
    try:
        for name, part in (("stock", stock), ("delays", delays)):
            if options.only in (None, name):
                part.print_report(options.seed)
    except Violation as violation:
        print(f"{violation}\nFAILED with --seed {options.seed}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
