"""Changes JSON by its values. Changed by its bytes, it would seldom get past Python's own parser."""

import json
import re
from contextlib import suppress

from tests.fuzz.target import to_json

NUMBERS = [-1, 0, 1, 2, 255, 4096, 65535, 10**6, 2**31, 2**32 - 1, 2**40, 2**62, 2**63, 2**64 - 1, 10**30]
ODDITIES = [
    None,
    True,
    1.0,
    0.5,
    float("nan"),
    float("inf"),
    "",
    "0",
    "²",
    "\ud800",
    "9" * 5000,
    [],
    {},
    [[]],
]


def mutate_json(data, random, mutate_bytes):
    """None if `data` is not JSON."""
    with suppress(ValueError, RecursionError):
        root = [json.loads(data)]
        for _ in range(random.choice([1, 1, 2, 3])):
            _change(list(_places(root)), random, mutate_bytes)
            root = [json.loads(to_json(root[0] if root else None))]
        return to_json(root[0])
    return None


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _change(places, random, mutate_bytes):
    parent, key = random.choice(places)
    value, how = parent[key], random.randrange(12)
    if how == 0:
        del parent[key]
    elif how == 1:
        parent[key] = random.choice(ODDITIES)
    elif how == 2:
        other, name = random.choice(places)
        parent[key] = json.loads(to_json(other[name]))
    elif how == 3 and isinstance(parent, list):
        parent[key:key] = [value] * random.choices([1, 2, 300], [15, 15, 1])[0]
    elif how == 3:
        parent[random.choice([each for each in ODDITIES if isinstance(each, str)])] = value
    elif isinstance(value, str) and how < 6:
        parent[key] = re.sub(r"\d+", str(random.choice([0, *NUMBERS])), value, count=1)
    elif isinstance(value, str):
        parent[key] = mutate_bytes(value.encode(errors="replace"), len(value) + 8).decode(errors="replace")
    elif isinstance(value, int):
        parent[key] = random.choice([*NUMBERS, value - 1, value + 1])
