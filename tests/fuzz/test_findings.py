"""The targets without atheris: their seeds are good, and what the fuzzer has found stays mended."""

import random

import pytest

from tests.fuzz.mutation import mutate_json
from tests.fuzz.target import FINDINGS, MOST_BYTES, Target
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_every_seed_parses(name):
    seeds = TARGETS[name].seeds()
    assert seeds
    for seed in seeds:
        TARGETS[name].parse(seed)


# A hang inside NumPy never comes back for a signal's handler.
@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("path", sorted(FINDINGS.glob("*/*")), ids=lambda p: f"{p.parent.name}/{p.name}")
def test_a_finding_stays_mended(path):
    TARGETS[path.parent.name].check(path.read_bytes())


def test_another_error_and_a_large_allocation_are_findings():
    target = Target(lambda data: bytes(int(data) or {}[0]), list, (ValueError,))
    target.check(b"documented")
    with pytest.raises(KeyError):
        target.check(b"0")
    with pytest.raises(MemoryError):
        target.check(b"%d" % (2 * MOST_BYTES))


def test_mutated_json_is_other_json():
    mutants = {mutate_json(b'{"a":[1,"b"]}', random.Random(n), lambda data, most: b"c") for n in range(50)}
    assert len(mutants) > 20
    assert None not in mutants
