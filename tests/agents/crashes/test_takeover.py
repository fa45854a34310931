"""Leases: work stays with a live worker, however long it takes, and leaves a dead or silent one."""

import asyncio
import os
import signal
import time
from functools import partial

import pytest

from fiamme import Agent
from fiamme.bus.ledger.sqlite import Sqlite
from fiamme.bus.store import effects
from tests.chaos.patches import ACK_WAIT, on_another_host, short_ack_wait
from tests.chaos.pipeline import Task, poster
from tests.chaos.site import RESULTS, record
from tests.support import eventually, wait_until

from .agents import archivist, clerk, gated_clerk, once_each

pytestmark = pytest.mark.once_only


async def heartbeats_for(site, worker, seconds):
    def latest():
        return site.query(f"SELECT seen FROM fiamme.workers WHERE pid = {worker.pid}")[0][0]

    until = latest() + seconds
    await eventually(lambda: latest() > until)


async def test_long_handlers_and_the_jobs_behind_them_start_once(sqlite_site):
    site, one_at_a_time = sqlite_site, partial(gated_clerk, concurrency=1)
    options = {"lease": ACK_WAIT, "patches": [short_ack_wait]}
    workers = [await site.start(one_at_a_time, archivist, **options).ready() for _ in range(2)]
    await site.bus.publish_many("jobs", range(5))
    await site.seen("started", 2)

    await heartbeats_for(site, workers[0], 4 * ACK_WAIT)
    site.world.add("go", 1)
    await site.settled()

    assert sorted(site.world.entries("started")) == list("01234")
    assert site.results() == once_each(*range(5))


@pytest.mark.parametrize(
    "where",
    [{"lease": "1h"}, {"lease": "1s", "patches": [on_another_host]}],
    ids=["same host, with no wait for the lease", "another host, once the lease lapses"],
)
async def test_a_live_replica_takes_over_from_a_killed_one(site, where):
    await site.bus.publish("jobs", 1)
    victim = site.start(gated_clerk, **where)
    await site.seen("started")
    heir = await site.start(clerk, archivist).ready()

    victim.kill()
    await site.settled()

    assert site.results() == once_each(1)
    assert site.world.entries(f"started by {heir.pid}") == ["1"]
    await heir.says(f"process {victim.pid} is gone or silent")


async def test_sigterm_stops_pulling_and_keeps_the_lease_while_handlers_finish(sqlite_site):
    site = sqlite_site
    await site.bus.publish("jobs", 1)
    leaver = site.start(gated_clerk, lease="1s")
    await site.seen("started")

    leaver.send(signal.SIGTERM)
    await heartbeats_for(site, leaver, 0.3)
    await site.bus.publish("jobs", 2)
    stayer = await site.start(clerk, archivist).ready()
    await heartbeats_for(site, leaver, 1.5)
    site.world.add("go", 1)

    assert await leaver.ended() == 0
    await site.settled()
    assert site.world.entries(f"started by {leaver.pid}") == ["1"]
    assert site.world.entries(f"started by {stayer.pid}") == ["2"]
    assert site.results() == once_each(1, 2)


async def test_a_handler_cancelled_after_the_grace_time_costs_no_attempt(site):
    await site.bus.publish("jobs", 1)
    for starts in (1, 2):
        leaver = site.start(partial(gated_clerk, attempts=1), grace="50ms", lease="1h")
        await site.seen("started", starts)
        assert await leaver.stop() == 0
    assert site.results() == []

    await site.start(partial(clerk, attempts=1)).ready()
    await site.settled()

    assert site.query("SELECT n, text FROM results") == [(1, "attempt 1")]


def slow_starter(world):
    async def load_model():
        await eventually(lambda: world.count("go"))
        yield

    agent = Agent("clerk", lifespan=load_model)

    @agent.on("jobs")
    async def work(n: int):
        pass

    return agent


async def test_the_lease_is_kept_through_a_slow_lifespan(sqlite_site):
    site = sqlite_site
    await site.start(archivist).ready()
    worker = site.start(slow_starter, lease="1s")
    await eventually(lambda: site.count("fiamme.workers") == 2)

    await heartbeats_for(site, worker, 1.1)
    site.world.add("go", 1)

    assert "silent" not in (await worker.ready()).log


def blocker(world, *, seconds=None):
    """Blocks the event loop for `seconds`, or else until the world says "go"."""
    agent = Agent("clerk", schema=RESULTS)

    @agent.on("jobs")
    async def work(n: int, ctx):
        world.add("started", n)
        if seconds:
            time.sleep(seconds)
        else:
            wait_until(lambda: world.count("go"))
        record(ctx, "clerk", n, "blocker")

    return agent


async def test_a_handler_that_blocks_the_loop_is_taken_over_and_told_so(site):
    await site.bus.publish("jobs", 1)
    blocked = site.start(blocker, lease="500ms")
    await site.seen("started")
    await site.start(clerk).ready()
    await site.settled()

    site.world.add("go", 1)

    await blocked.says("blocked the event loop")
    await blocked.says("what this attempt staged is dropped")
    assert site.query("SELECT n, text FROM results") == [(1, "attempt 2")]


async def test_a_handler_that_blocks_the_loop_on_every_replica_still_commits(sqlite_site):
    site = sqlite_site
    for _ in range(2):
        await site.start(partial(blocker, seconds=1.2), lease="400ms").ready()

    await site.bus.publish("jobs", 1)
    await site.settled()

    assert await site.bus.incidents() == []
    assert site.results() == [("clerk", 1)]


def freeze_once_an_effect_is_ours():
    begin = effects.begin

    def begin_and_freeze(tx, *arguments):
        tx.callbacks.append(lambda: os.kill(os.getpid(), signal.SIGSTOP))
        return begin(tx, *arguments)

    effects.begin = begin_and_freeze


async def test_permission_for_an_effect_that_arrives_late_is_not_used(site):
    await site.bus.publish("tasks.written", Task(1))
    late = site.start(poster, lease="500ms", patches=[freeze_once_an_effect_is_ours])
    await eventually(lambda: late.is_frozen)
    await site.start(poster).ready()
    await site.settled()

    late.send(signal.SIGCONT)

    await late.says("lost its claim")
    assert site.world.entries("posted") == ["1"]


def slow_commits():
    commit = Sqlite.commit

    def slowly(database):
        time.sleep(0.15)
        commit(database)

    Sqlite.commit = slowly


async def test_an_effect_still_starts_when_every_write_takes_most_of_a_lease(sqlite_site):
    site = sqlite_site
    await site.start(poster, lease="200ms", patches=[slow_commits]).ready()

    await site.bus.publish("tasks.written", Task(1))
    await site.settled()

    assert site.world.entries("posted") == ["1"]


def fragile(world):
    """Job 0 is slow, and job 3 kills the process."""
    agent = Agent("clerk", schema=RESULTS)

    @agent.on("jobs")
    async def work(n: int, ctx):
        if n == 3:
            await asyncio.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        await asyncio.sleep(0.05 if n else 1.2)
        record(ctx, "clerk", n)

    return agent


async def test_a_message_that_kills_its_process_is_held_and_its_neighbours_are_not(site):
    await site.bus.publish_many("jobs", range(8))
    site.start(fragile)

    async def survives():
        if site.workers[-1].status is not None:
            site.start(fragile)
        return site.workers[-1].was_ready and await site.is_settled()

    await eventually(survives)

    [incident] = await site.bus.incidents()
    assert (incident.kind, [held.preview for held in incident.messages]) == ("failed", ["3"])
    assert "its process died" in incident.reason
    assert site.results() == [("clerk", n) for n in range(8) if n != 3]


def orchestrator(world):
    agent = Agent("orchestrator", schema=RESULTS)

    @agent.on("sums")
    async def add_squares(count: int, ctx):
        record(ctx, "orchestrator", sum(await ctx.gather("squares", "squares", range(count))))

    return agent


def squarer(world):
    """Finishes the first hundred at once, the next fifty at "go", and the rest at a second."""
    agent = Agent("squarer")

    @agent.on("squares", concurrency=200)
    async def square(n: int):
        world.add("started", n)
        await eventually(lambda: world.count("go") >= n // 50 - 1, 100)
        return n * n

    return agent


async def test_no_sub_task_runs_again_when_its_orchestrator_is_killed(site):
    await site.start(squarer).ready()
    victim = site.start(orchestrator)
    await site.bus.publish("sums", 200)
    await site.seen("started", 200)
    await eventually(lambda: site.count("fiamme.inbox") == 100)

    victim.kill()
    site.world.add("go", 1)
    await eventually(lambda: site.count("fiamme.inbox") == 150)
    heir = await site.start(orchestrator).ready()
    await eventually(lambda: site.claims_of(heir))
    site.world.add("go", 2)
    await site.settled()

    assert site.results() == [("orchestrator", sum(n * n for n in range(200)))]
    assert sorted(map(int, site.world.entries("started"))) == list(range(200))
