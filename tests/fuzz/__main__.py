"""Fuzzes Feedline's parsers with atheris, one after another.

A finding is an undocumented error, a crash, a hang or a large allocation. Its input goes to
tests/fuzz/findings/TARGET, where the tests replay it. Mend it, and name the file for what it does.
"""

import argparse
import sys

from tests.fuzz.runner import run
from tests.fuzz.targets import TARGETS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default: 60)")
    parser.add_argument("target", nargs="?", choices=TARGETS, help="default: all")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    names = [options.target] if options.target else TARGETS
    failed = [name for name in names if not run(name, options.seconds)]
    sys.exit(f"findings in: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
