"""Replicas around a Lease in memory, on a clock that jumps instead of waiting."""

import asyncio
import selectors

import pytest

from feedline_operator.api.kinds import Key
from feedline_operator.election import Election
from feedline_operator.kube.client import ApiError


class JumpingClock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return super().select(0)


def simulate(scenario):
    clock = JumpingClock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(scenario(World()))


class World:
    def __init__(self):
        self.lease = None
        self.leading = set()
        self.terms = []

    def start(self, name):
        async def lead():
            assert not self.leading, "two replicas act at once"
            self.leading.add(name)
            self.terms.append(name)
            try:
                await asyncio.Future()
            finally:
                self.leading.remove(name)

        replica = Replica(self)
        replica.task = asyncio.create_task(Election(replica, Key("system", "operator"), name).run(lead))
        return replica


class Replica:
    """One replica's way to the API server."""

    def __init__(self, world):
        self.world = world
        self.fault = None

    async def travel(self):
        await asyncio.sleep(3600 if self.fault == "hangs" else 0.01)
        if self.fault == "refused":
            raise ApiError(None, "no answer")

    async def get(self, kind, key):
        await self.travel()
        return self.world.lease

    async def replace(self, kind, manifest):
        await self.travel()
        if manifest.get("version") != (self.world.lease or {}).get("version"):
            raise ApiError(409, "the object has been modified")
        self.world.lease = manifest | {"version": object()}

    create = replace


def test_of_replicas_that_start_together_one_leads_for_good():
    async def scenario(world):
        replicas = [world.start(name) for name in "abc"]
        await asyncio.sleep(600)
        assert len(world.terms) == len(world.leading) == 1
        assert not any(each.task.done() for each in replicas)

    simulate(scenario)


@pytest.mark.parametrize("fault", ["hangs", "refused"])
def test_a_leader_that_is_cut_off_stops_before_the_standby_starts_and_can_lead_again(fault):
    async def scenario(world):
        first = world.start("first")
        await asyncio.sleep(1)
        second = world.start("second")
        await asyncio.sleep(60)

        first.fault = fault
        await asyncio.sleep(10)
        assert not world.leading
        await asyncio.sleep(10)
        assert world.leading == {"second"}

        first.fault = None
        await asyncio.sleep(60)
        second.task.cancel()
        await asyncio.sleep(2.5)
        assert world.terms == ["first", "second", "first"]
        assert world.lease["spec"]["leaseTransitions"] == 2

    simulate(scenario)


def test_a_short_outage_or_a_deleted_lease_ends_no_term():
    async def scenario(world):
        first = world.start("first")
        await asyncio.sleep(1)
        second = world.start("second")
        await asyncio.sleep(5)
        first.fault = second.fault = "refused"
        await asyncio.sleep(5)
        first.fault = second.fault = None
        for _ in range(10):
            await asyncio.sleep(6.7)
            world.lease = None
        await asyncio.sleep(5)
        assert world.terms == list(world.leading) == ["first"]

    simulate(scenario)
