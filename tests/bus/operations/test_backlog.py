"""Guarantee 2: a backlog that nears or passes retention is reported, and nothing else is."""

import pytest

from fiamme import Agent, Bus
from fiamme.bus.reports.backlog import backlogs
from fiamme.client import core_of
from tests.support import eventually


def agent_on(name, subject, seen):
    agent = Agent(name)

    @agent.on(subject)
    async def take(payload: dict, ctx):
        seen.append(payload)

    return agent


@pytest.fixture
async def bus(nats, namespace):
    config = {"namespace": namespace, "defaults": {"retention": "2s", "dedup_window": "1s"}}
    async with Bus(nats.url, ledger="ledger.db", config=config) as bus:
        yield bus


async def report(bus):
    return {
        b.agent: b for b in await backlogs(core_of(bus).broker, (await core_of(bus).admin()).ledger)
    }


async def all_expire(bus):
    async def empty():
        info = await core_of(bus).broker.jetstream.stream_info(
            core_of(bus).broker.names.stream("default")
        )
        return not info["state"]["messages"]

    await eventually(empty)


def tasks(count, first=0):
    return [{"n": n} for n in range(first, first + count)]


async def test_what_expired_while_nothing_ran_is_logged_by_a_short_run(bus, caplog):
    seen = []
    late = agent_on("late", "jobs", seen)
    await bus.serve(late, until_idle=True)
    await bus.publish_many("jobs", tasks(5))
    await all_expire(bus)
    await bus.publish_many("jobs", tasks(8, first=5))

    await bus.serve(late, until_idle=True)

    assert len(seen) == 8
    assert caplog.text.count("up to 5 message(s) on jobs may have expired before late") == 1
    assert (await report(bus))["late"].expired == 5


async def test_a_watched_backlog_nears_and_then_expires_with_an_exact_count(bus):
    await bus.serve(agent_on("late", "jobs", []), agent_on("idle", "rare", []), until_idle=True)
    await bus.publish_many("jobs", tasks(3))
    await bus.publish_many("unrelated", tasks(4))
    fresh = (await report(bus))["late"]
    assert (fresh.waiting, fresh.expired, fresh.retention) == (3, 0, 2)

    async def nearing():
        return (await report(bus))["late"].nearing

    await eventually(nearing)
    await all_expire(bus)

    after = await report(bus)
    assert (after["late"].waiting, after["late"].expired, after["late"].expired_at_least) == (
        0,
        3,
        3,
    )
    assert after["late"].warnings()[0].startswith("3 message(s) on jobs expired before late")
    assert after["idle"].warnings() == []


async def test_no_alarm_for_an_agent_that_stopped_with_nothing_waiting(bus, caplog):
    seen = []
    agent = agent_on("prompt", "jobs", seen)
    async with bus.running(agent):
        await bus.publish_many("jobs", tasks(5))
        await bus.publish_many("unrelated", tasks(5))
        await eventually(lambda: len(seen) == 5)
    await all_expire(bus)

    await bus.serve(agent, until_idle=True)

    assert (await report(bus))["prompt"].warnings() == []
    assert "expire" not in caplog.text
