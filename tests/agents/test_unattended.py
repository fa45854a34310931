"""Work that does not move is reported once, and the incident closes when it moves."""

import asyncio

from fiamme import Agent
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
