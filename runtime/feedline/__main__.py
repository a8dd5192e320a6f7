"""The entry point of `feedline` and `python -m feedline`."""

import os
import signal
import sys


def main() -> None:
    # A container's first process never gets a signal that it has no handler for. This covers the imports.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from feedline.cli.main import run

    run()


if __name__ == "__main__":
    main()
