"""The real lane scheduler against simulated workers, in simulated time."""

import random
from collections import Counter, deque

import numpy as np
import pytest

from feedline.client.lanes.book import Book
from feedline.client.lanes.scheduler import LaneScheduler
from feedline.pipeline.block import Block, News
from feedline.pipeline.plan import Outline, Plan, Position, Reading
from feedline.wire.delivery import Delivery

TICK = 0.01


class Simulation:
    """A block is one row: its epoch, lane and step."""

    def __init__(self, lengths, budget=1 << 30, block_bytes=1000, rank=0, world_size=1):
        self.lengths, self.block_bytes = lengths, block_bytes
        self.plan = Plan(
            Outline({}, 0, len(lengths), "keep", None, len(lengths)),
            Reading(0, rank, world_size, world_size > 1),
        )
        self.scheduler = LaneScheduler(budget, Book(), len(lengths) // world_size)
        self.scheduler.restart(self.plan, Position(0, 0))
        self.now = 0.0
        self.queues, self.speeds, self.credit, self.frozen = {}, {}, Counter(), set()
        self.holder, self.replays, self.computed = {}, 0, Counter()
        self.rows, self.epochs = [], 0

    def add(self, name, blocks_per_tick=1.0):
        self.queues[name], self.speeds[name] = deque(), blocks_per_tick
        self.scheduler.add(name, name, self.now)

    def kill(self, name):
        del self.queues[name]
        self.frozen.discard(name)
        self.scheduler.lose(name)

    def run(self, seconds, take=True):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for name in self.queues.keys() - self.frozen:
                self.credit[name] = self.credit[name] + self.speeds[name] if self.queues[name] else 0
            for name in [name for name in self.queues if name not in self.frozen]:
                while self.queues[name] and self.credit[name] >= 1:
                    self._work(name)
            while cut := self.scheduler.cut():
                cut.outcomes += cut.weft.weave()
            while take and (chunk := self.scheduler.take()):
                self.rows += [tuple(row) for batch in chunk.data for row in batch.tolist()]
                self.epochs += chunk.ends_epoch
            for name, request in self.scheduler.assign(self.now):
                self.queues[name].append((request, deque(range(request.next, request.end))))

    def _work(self, name):
        request, steps = self.queues[name][0]
        epoch, lane = request.start.epoch, request.lane.lane
        self.replays += self.holder.get((epoch, lane), name) != name
        self.holder[epoch, lane], length, blocks = name, self.lengths[lane], []
        while steps and self.credit[name] >= 1:
            step = steps.popleft()
            blocks.append(Block(np.array([[epoch, lane, step]])) if step < length else Block(None, dead=True))
            self.credit[name] -= 1
            self.computed[name] += 1
            if step >= length:
                steps.clear()
        news = News(reach=min(length, step + 2), length=length if step + 1 >= length else None)
        if not steps:
            self.queues[name].popleft()
        delivery = Delivery(blocks, news, self.block_bytes * len(blocks))
        self.scheduler.answer(name, request.step_id, delivery, not steps, self.now)

    def expected(self, epochs):
        steps, lanes = range(max(self.lengths)), list(enumerate(self.lengths))
        return [(e, lane, step) for e in range(epochs) for step in steps for lane, end in lanes if step < end]


@pytest.mark.parametrize("seed", range(12))
def test_every_block_comes_once_and_in_order_whatever_happens_to_the_workers(seed):
    rng = random.Random(seed)
    simulation = Simulation([rng.choice([0, 1, 40, 150]) for _ in range(7)] + [90], rng.choice([1, 1 << 30]))
    for turn in range(60):
        name, fault = rng.choice([*simulation.queues, None]), rng.random()
        if name is None or fault < 0.3:
            simulation.add(f"worker {turn}", rng.choice([0.2, 1, 7]))
        elif fault < 0.55:
            simulation.kill(name)
        elif fault < 0.9:
            simulation.frozen ^= {name}
        else:
            simulation.scheduler.drain(name)
        simulation.run(rng.choice([0.01, 0.1, 0.7]), take=rng.random() < 0.8)
    simulation.add("last", 10)
    before = simulation.epochs
    simulation.run(20)
    assert simulation.epochs > before
    assert simulation.rows == simulation.expected(simulation.epochs + 1)[: len(simulation.rows)]


def test_lanes_spread_evenly_stay_put_and_go_to_a_new_worker():
    simulation = Simulation([10**6] * 12)
    for name in "abc":
        simulation.add(name)
    simulation.run(10)
    assert (Counter(simulation.holder.values()), simulation.replays) == ({"a": 4, "b": 4, "c": 4}, 0)
    simulation.add("d")
    simulation.run(10)
    assert (set(Counter(simulation.holder.values()).values()), simulation.replays) == ({3}, 3)
    assert sum(simulation.computed.values()) > 0.9 * (3 + 4) * 10 / TICK


def test_ranks_with_a_lane_each_spread_over_the_pool_and_over_a_larger_one():
    ranks = [Simulation([10**6] * 4, rank=rank, world_size=4) for rank in range(4)]
    for names, each in (("ab", 2), ("cd", 1)):
        for name in names:
            for simulation in ranks:
                simulation.add(name)
                simulation.run(1)
        homes = Counter(home for simulation in ranks for home in simulation.holder.values())
        assert set(homes.values()) == {each}


def test_a_slow_worker_is_left_with_few_lanes():
    simulation = Simulation([10**6] * 16)
    for name in "abcd":
        simulation.add(name, 0.1 if name == "a" else 1)
    simulation.run(5)
    before = len(simulation.rows)
    simulation.run(20)
    assert len(simulation.rows) - before > 0.8 * 3 * 20 / TICK


def test_a_stalled_trainer_fetches_no_more_than_its_budget():
    simulation = Simulation([10**6] * 8, budget=100_000)
    simulation.add("a", 50)
    simulation.run(5, take=False)
    assert 50 <= simulation.computed["a"] <= 100
