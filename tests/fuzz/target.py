"""What a fuzz target is, and what counts as a finding."""

import json
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FINDINGS = Path(__file__).parent / "findings"
"""A folder for each target, with an input in each file."""
MOST_BYTES = 64 << 20


class Target(NamedTuple):
    parse: Callable[[bytes], object]
    seeds: Callable[[], list[bytes]]
    """Good inputs, from our own encoders."""
    errors: tuple[type[Exception], ...]
    """The documented ones."""
    is_json: bool = False

    def check(self, data):
        """Raises on any other error, and if the input takes more than `MOST_BYTES`."""
        tracemalloc.start()
        try:
            with suppress(*self.errors):
                self.parse(data)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        if peak > MOST_BYTES:
            raise MemoryError(f"{len(data)} bytes of input took {peak} of memory")


class UnusableError(Exception):
    """The input cannot reach the parser: the wire's own format could not carry it."""


def from_json(data):
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise UnusableError from None


def to_json(value):
    return json.dumps(value, separators=(",", ":")).encode()
