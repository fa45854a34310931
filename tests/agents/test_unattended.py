"""Work that does not move is reported once, and the incident closes when it moves."""

import asyncio
import time

from fiamme import Agent, Retry
from fiamme.agents.attempt.attempt import current_attempt
from fiamme.agents.attempt.stalls import report_overrun
from tests.support import eventually


async def none_open(bus):
    return not await bus.incidents()


async def test_overruns_share_an_incident_that_closes_with_the_last_or_with_their_worker(rig):
    bus, agent, threads = await rig.bus(), Agent("slow"), []
    listener, notices = rig.listener("fiamme.incidents.unattended")

    @agent.on("job")
    async def job(n):
        threads.append(asyncio.Future())
        report_overrun(current_attempt.get(), "the thread of step 'draft'", threads[-1])

    async with bus.running(agent, listener):
        await bus.request("job", 1)
        await bus.request("job", 2)
        [incident] = await bus.incidents()
        assert (incident.kind, incident.state, incident.held) == ("unattended", "observed", 0)
        threads[0].set_result(None)
        await bus.request("job", 3)
        assert [each.id for each in await bus.incidents()] == [incident.id]
        threads[1].set_result(None)
        threads[2].set_result(None)
        await eventually(lambda: none_open(bus))
        assert [notice["id"] for notice in await eventually(lambda: notices)] == [incident.id]
        await bus.request("job", 4)
        assert await bus.incidents()
    assert await none_open(bus)


async def test_endless_retry_is_reported_slows_down_and_stops_adding_rows(rig):
    bus, agent, starts, done = await rig.bus(), Agent("poller"), [], asyncio.Event()

    @agent.on("job")
    async def job(n, ctx):
        starts.append((ctx.retries, time.time()))
        if not done.is_set():
            raise Retry(after=0)

    async with bus.running(agent):
        receipt = await bus.publish("job", 1)
        await eventually(lambda: len(starts) > 101)
        [incident] = await bus.incidents(receipt.session)
        assert (incident.kind, incident.evidence["cause"]) == ("unattended", "retries")
        done.set()
        await eventually(lambda: none_open(bus))
    assert [retries for retries, _ in starts] == list(range(len(starts)))
    assert starts[101][1] - starts[99][1] >= 2
    events = await rig.rows(bus, "SELECT kind, count(*) FROM fiamme.events GROUP BY kind")
    assert dict(events) == {"postponed": 100, "unattended": 1}


async def test_new_messages_get_slots_beside_retries_that_are_always_due(rig):
    bus, agent, retried, handled = await rig.bus(), Agent("shared"), [], []

    @agent.on("job", concurrency=2)
    async def job(n, ctx):
        await asyncio.sleep(0.02)
        if n < 0:
            retried.append(ctx.retries)
            raise Retry(after=0)
        handled.append(n)

    await bus.publish_many("job", range(-60, 0))
    async with bus.running(agent):
        await eventually(lambda: any(retried))
        await bus.publish_many("job", range(20))
        await eventually(lambda: len(handled) == 20)
    assert max(retried) < 20  # long before the retries were slowed down


async def test_nested_effects_that_want_each_others_keys_end_at_the_timeout(rig):
    bus, agent, both = await rig.bus(), Agent("a"), asyncio.Barrier(2)

    @agent.on("job", timeout=0.5)
    async def job(n, ctx):
        async def outer():
            await both.wait()
            await ctx.effect("lock", list, key=1 - n)

        await ctx.effect("lock", outer, key=n)

    await bus.publish_many("job", [0, 1])
    await bus.serve(agent, until_idle=True)
    assert {incident.kind for incident in await bus.incidents()} == {"in_doubt"}
    reasons = await rig.rows(bus, "SELECT detail FROM fiamme.events WHERE kind = 'failed'")
    assert any("timeout" in detail for (detail,) in reasons)
