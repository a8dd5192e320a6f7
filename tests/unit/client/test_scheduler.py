"""The real scheduler against simulated workers, in simulated time."""

import random
from collections import Counter, deque

import pytest

import feedline as fl
from feedline.client.peers import MIN_PATIENCE_SECONDS
from feedline.client.scheduler import Scheduler
from feedline.pipeline.plan import Outline, Plan, Position, Reading
from feedline.wire.delivery import Chunk

TICK = 0.01


class Simulation:
    """A step's data is its position."""

    def __init__(self, rows=1000, budget=1 << 30, step_bytes=1000, repeat=False):
        self.plan = Plan(Outline({}, rows, 1, "keep", None), Reading(repeat=repeat))
        self.scheduler = Scheduler(budget)
        self.scheduler.restart(self.plan, Position(0, 0))
        self.step_bytes = step_bytes
        self.now = 0.0
        self.queues, self.speeds, self.credit = {}, {}, Counter()
        self.frozen, self.computed, self.taken = set(), Counter(), []
        self.poison = self.failing = None
        self.crashes = 0

    def add(self, name, steps_per_tick=1.0):
        self.queues[name], self.speeds[name] = deque(), steps_per_tick
        self.scheduler.add(name, name.partition("/")[0], self.now)

    def kill(self, name):
        del self.queues[name]
        self.frozen.discard(name)
        self.scheduler.lose(name)

    def tick(self, take=True):
        self.now += TICK
        for name in [name for name in self.queues if name not in self.frozen]:
            self.credit[name] = self.credit[name] + self.speeds[name] if self.queues[name] else 0
            while self.queues[name] and self.credit[name] >= 1:
                self._work(name)
        while take and (answer := self.scheduler.take()) is not None:
            if isinstance(answer, Exception):
                raise answer
            self.taken += answer.data
        for name, request in self.scheduler.assign(self.now):
            positions = [self.plan.after(request.start, step) for step in range(request.steps)]
            self.queues[name].append((request, positions))

    def _work(self, name):
        request, positions = self.queues[name][0]
        if request.isolate:
            self.scheduler.started(name, request.step_id)
        part = positions[: int(self.credit[name])]
        if self.poison in part:  # the steps before it in the frame die with it
            self.crashes += 1
            self.kill(name)
            self.add(name, self.speeds[name])
            return
        if part[0] == self.failing:
            self.queues[name].popleft()
            self.scheduler.fail(name, request.step_id, fl.PipelineError("bad"), self.now)
            return
        part = part[: part.index(self.failing)] if self.failing in part else part
        del positions[: len(part)]
        self.credit[name] -= len(part)
        self.computed[name] += len(part)
        if not positions:
            self.queues[name].popleft()
        chunk = Chunk(part, nbytes=len(part) * self.step_bytes)
        self.scheduler.answer(name, request.step_id, chunk, not positions, self.now)

    def read(self, steps, limit=100.0):
        deadline = self.now + limit
        while len(self.taken) < steps:
            assert self.now < deadline, "the reader hangs"
            self.tick()

    def assert_in_order(self, start=Position(0, 0)):  # noqa: B008
        rows = self.plan.rows
        first = start.epoch * rows + start.row
        assert self.taken == [divmod(first + step, rows) for step in range(len(self.taken))]


@pytest.mark.parametrize("seed", range(40))
def test_steps_arrive_once_and_in_order_under_any_faults(seed):
    dice = random.Random(seed)
    run = Simulation(dice.choice([1, 7, 300]), budget=dice.choice([1, 20_000, 1 << 30]), repeat=seed % 2)
    start = Position(0, 0)
    for turn in range(1500):
        names, roll = list(run.queues), dice.random()
        if roll < 0.02 and len(names) < 6:
            run.add(f"w{turn}", dice.choice([0.1, 1, 7]))
        elif roll < 0.03 and names:
            run.kill(dice.choice(names))
        elif roll < 0.05 and names:
            run.frozen ^= {dice.choice(names)}
        elif roll < 0.055 and names:
            run.scheduler.drain(dice.choice(names))
        elif roll < 0.058:
            run.assert_in_order(start)
            start, run.taken = Position(dice.randrange(3), dice.randrange(run.plan.rows)), []
            run.scheduler.restart(run.plan, start)
        for name in run.scheduler.drained():
            run.kill(name)
        run.tick(take=dice.random() < 0.7)
    run.add("last")
    run.read(len(run.taken) + 100, limit=300)
    run.assert_in_order(start)


def test_with_no_faults_nothing_is_computed_twice_and_faster_workers_get_more():
    run = Simulation(rows=10**6)
    for name, speed in {"fast": 4, "usual": 2, "slow": 0.5}.items():
        run.add(name, speed)
    run.read(5000)
    assert run.scheduler.retried_runs == 0
    assert run.computed["fast"] > 1.5 * run.computed["usual"] > 3 * run.computed["slow"]
    assert run.now < 1.15 * 5000 / 6.5 * TICK


def test_a_frozen_worker_of_many_processes_costs_one_patience():
    run = Simulation(rows=10**6)
    for name in ["frozen/0", "frozen/1", "frozen/2", "frozen/3", "well/0"]:
        run.add(name, 50)
    run.read(5000)
    run.frozen = {name for name in run.queues if name.startswith("frozen")}
    run.read(len(run.taken) + 6000, limit=MIN_PATIENCE_SECONDS + 6000 / 50 * TICK + 0.5)
    run.assert_in_order()


def test_two_answers_to_one_run_may_overlap_anywhere():
    run = Simulation()
    run.add("a", 100)
    run.read(100)
    run.frozen = {"a"}
    run.tick()
    request, positions = run.queues["a"][0]
    run.add("b")
    hedges = run.scheduler.assign(run.now + 2 * MIN_PATIENCE_SECONDS)
    ((_, hedge),) = hedges
    assert (hedge.start, hedge.steps) == (request.start, request.steps)

    for name, asked, part in [
        ("b", hedge, slice(2)),
        ("a", request, slice(5)),
        ("b", hedge, slice(2, 4)),
        ("b", hedge, slice(4, 9)),
    ]:
        run.scheduler.answer(name, asked.step_id, Chunk(positions[part]), False, run.now)
    assert [step for chunk in iter(run.scheduler.take, None) for step in chunk.data] == positions[:9]
    assert run.scheduler.late_answers == 1


def test_slow_workers_are_not_taken_for_frozen_once_they_have_answered():
    run = Simulation()
    for name in "abc":
        run.add(name, TICK / 5)
    run.read(30)
    assert run.scheduler.retried_runs == 0


@pytest.mark.parametrize(("budget", "most"), [(30 << 20, 40 << 20), (1 << 40, 32 * 10 << 20)])
def test_a_stalled_trainer_stops_the_fetching(budget, most):
    run = Simulation(budget=budget, step_bytes=10 << 20)
    for name in "abcdefgh":
        run.add(name)
    run.read(50)
    for _ in range(500):
        run.tick(take=False)
    assert 0 < run.scheduler.buffered_bytes <= most


def test_fetching_reaches_into_the_next_epoch_and_no_further():
    run = Simulation(rows=3)
    run.add("a")
    run.add("b")
    for _ in range(100):
        run.tick(take=False)
    assert run.computed.total() == 6


def test_an_error_arrives_at_its_step():
    run = Simulation()
    run.failing = Position(0, 333)
    run.add("a", 9)
    run.add("b", 2)
    with pytest.raises(fl.PipelineError):
        run.read(1000)
    assert len(run.taken) == 333


def test_a_step_that_kills_workers_is_singled_out_from_its_neighbours():
    run = Simulation()
    run.poison = Position(0, 333)
    run.add("a", 9)
    run.add("b", 9)
    with pytest.raises(fl.WorkerCrashError, match="step 333 of epoch 0"):
        run.read(1000)
    assert (len(run.taken), run.crashes) == (333, 5)


def test_workers_that_die_of_other_causes_never_get_a_step_blamed():
    run = Simulation()
    for _ in range(20):
        run.add("a", 0)
        run.tick()
        run.kill("a")
    run.add("a")
    run.read(100)
    run.assert_in_order()


def test_an_answer_that_was_not_asked_for_is_a_protocol_error():
    run = Simulation()
    run.add("a")
    ((_, request),) = run.scheduler.assign(0)
    with pytest.raises(fl.ProtocolError, match="not due"):
        run.scheduler.answer("a", request.step_id + 1, Chunk([0]), True, 0)
    with pytest.raises(fl.ProtocolError, match="2 steps where 1"):
        run.scheduler.answer("a", request.step_id, Chunk([0, 1]), True, 0)
