"""Lists of `host:port`, in a form that stays short for a job of any size."""

import itertools
import math
import re
from functools import lru_cache

from feedline.errors import ConfigError

MAX_HOSTS = 65536

_RANGE = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")
# No IPv6 literals: JAX and TensorFlow split an address at its first colon, without complaint.
_ADDRESS = re.compile(r"[A-Za-z0-9_.-]{1,253}:([0-9]{1,5})")


@lru_cache(maxsize=16)
def expand_addresses(text: str) -> tuple[str, ...]:
    """Reads `a:1,b:2`. As in a shell, `host-{0..3}:1` stands for four, and the last range runs fastest."""
    addresses: list[str] = []
    for entry in text.split(",") if text else ():
        first, *rest = _RANGE.split(entry.removeprefix("grpc://"))
        ranges = [range(int(low), int(high) + 1) for low, high in zip(rest[::3], rest[1::3], strict=True)]
        if not all(ranges):
            raise ConfigError(f"a range of hosts must count up, unlike that in {entry[:200]!r}")
        if len(addresses) + math.prod(map(len, ranges)) > MAX_HOSTS:
            raise ConfigError(f"a job has at most {MAX_HOSTS} hosts")
        for numbers in itertools.product(*ranges):
            tail = "".join(f"{number}{after}" for number, after in zip(numbers, rest[2::3], strict=True))
            addresses.append(_checked(first + tail))
    return tuple(addresses)


def _checked(address: str) -> str:
    match = _ADDRESS.fullmatch(address)
    if match is None or not 0 < int(match[1]) < 65536:
        raise ConfigError(
            f"a host's address is a name or an IPv4 address, a colon and a port, not {address[:200]!r}"
        )
    return address
