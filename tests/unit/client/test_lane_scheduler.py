"""The real lane scheduler against simulated workers, in simulated time."""

import random
from collections import Counter

import pytest

from benchmarks.scale.simulation import Simulation, StreamReader


def expected(lengths, epochs):
    steps, lanes = range(max(lengths)), list(enumerate(lengths))
    return [(e, lane, step) for e in range(epochs) for step in steps for lane, end in lanes if step < end]


@pytest.mark.parametrize("seed", range(12))
def test_every_block_comes_once_and_in_order_whatever_happens_to_the_workers(seed):
    rng = random.Random(seed)
    reader = StreamReader([rng.choice([0, 1, 40, 150]) for _ in range(7)] + [90], rng.choice([1, 1 << 30]))
    simulation = Simulation(reader)
    for turn in range(60):
        name, fault = rng.choice([*simulation.processes, None]), rng.random()
        if name is None or fault < 0.3:
            simulation.add(f"worker {turn}", rng.choice([20, 100, 700]))
        elif fault < 0.55:
            simulation.kill(name)
        elif fault < 0.9:
            simulation.freeze_or_thaw(name)
        else:
            reader.scheduler.drain(name)
        seconds, reader.stalled = rng.choice([0.01, 0.1, 0.7]), rng.random() >= 0.8
        simulation.run(seconds)
    simulation.add("last", 1000)
    before, reader.stalled = reader.epochs, False
    simulation.run(20, until=lambda: reader.epochs > before + 2)
    assert reader.epochs > before
    assert reader.taken == expected(reader.lengths, reader.epochs + 1)[: len(reader.taken)]


def test_lanes_spread_evenly_stay_put_and_go_to_a_new_worker():
    simulation = Simulation(reader := StreamReader([10**6] * 12))
    for name in "abc":
        simulation.add(name, 100)
    simulation.run(10)
    assert (Counter(reader.holders.values()), reader.replays) == ({"a": 4, "b": 4, "c": 4}, 0)
    simulation.add("d", 100)
    simulation.run(10)
    assert (set(Counter(reader.holders.values()).values()), reader.replays) == ({3}, 3)
    assert simulation.computed.total() > 0.9 * (3 + 4) * 10 * 100


def test_ranks_with_a_lane_each_spread_over_the_pool_and_over_a_larger_one():
    ranks = [StreamReader([10**6] * 4, rank=rank, world_size=4) for rank in range(4)]
    simulation = Simulation(*ranks)
    for names, each in (("ab", 2), ("cd", 1)):
        for name in names:
            simulation.add(name)
            simulation.run(1)
        homes = Counter(home for reader in ranks for home in reader.holders.values())
        assert set(homes.values()) == {each}


def test_a_slow_worker_is_left_with_few_lanes():
    simulation = Simulation(reader := StreamReader([10**6] * 16))
    for name in "abcd":
        simulation.add(name, 10 if name == "a" else 100)
    simulation.run(5)
    before = len(reader.taken)
    simulation.run(20)
    assert len(reader.taken) - before > 0.8 * 3 * 20 * 100


def test_a_stalled_trainer_fetches_no_more_than_its_budget():
    simulation = Simulation(reader := StreamReader([10**6] * 8, budget=100_000))
    simulation.add("a", 5000)
    reader.stalled = True
    simulation.run(5)
    assert 50 <= simulation.computed["a"] <= 100
