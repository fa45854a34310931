"""A query that runs away, and housekeeping that fails, stop no other work."""

import asyncio

import pytest

from fiamme import Agent
from fiamme.agents.worker import maintenance
from fiamme.bus.ledger import postgres as driver
from fiamme.bus.ledger.user_reads import SQLITE_CONNECTIONS
from fiamme.bus.store import pruning
from tests.support import eventually

ENDLESS = "WITH RECURSIVE up (n) AS (SELECT 1 UNION ALL SELECT n FROM up) SELECT count(*) FROM up"


async def test_a_fetch_is_interrupted_when_its_handler_times_out(lite):
    bus, agent = await lite.bus(), Agent("a")

    @agent.on("bad", timeout="100ms", attempts=1)
    async def bad(_, ctx):
        await ctx.db.fetch(ENDLESS)

    @agent.on("good")
    async def good(_, ctx):
        return await ctx.db.fetch("SELECT 1 AS n")

    async def all_held():
        return sum(incident.held for incident in await bus.incidents()) == SQLITE_CONNECTIONS

    async with bus.running(agent):
        await bus.publish_many("bad", range(SQLITE_CONNECTIONS))
        await eventually(all_held)
        assert await bus.request("good", timeout="20s") == [{"n": 1}]


async def test_one_agents_endless_fetches_leave_connections_for_others(lite):
    bus = await lite.bus(worker={"grace": "10ms"})
    bad, good, started = Agent("bad"), Agent("good"), []

    @bad.on("bad")
    async def endless(n, ctx):
        started.append(n)
        await ctx.db.fetch(ENDLESS)

    @good.on("good")
    async def quick(_, ctx):
        return await ctx.db.fetch("SELECT 1 AS n")

    async with bus.running(bad, good):
        await bus.publish_many("bad", range(SQLITE_CONNECTIONS))
        await eventually(lambda: len(started) == SQLITE_CONNECTIONS)
        assert await bus.request("good", timeout="20s") == [{"n": 1}]


@pytest.mark.parametrize("sql", ["SELECT * FROM nowhere", "SELECT pg_sleep(60)"])
async def test_pruning_fails_alone(rig, monkeypatch, caplog, sql):
    """The second statement is too slow on PostgreSQL, and unknown on SQLite."""
    monkeypatch.setattr(driver, "STATEMENT_SECONDS", 1.0)
    monkeypatch.setattr(maintenance, "PRUNE_SECONDS", 0.1)
    monkeypatch.setattr(pruning, "_prune_chunk", lambda tx, **_: tx.database.run_sql(sql, {}))
    others = asyncio.Event()
    loop = asyncio.get_running_loop()
    monkeypatch.setattr(
        pruning, "_prune_the_rest", lambda tx, **_: loop.call_soon_threadsafe(others.set)
    )
    bus, (agent, seen) = await rig.bus(), rig.listener("in")

    async with bus.running(agent):
        await eventually(lambda: "pruning failed" in caplog.text)
        await bus.request("in", 1)

    assert seen == [1] and others.is_set()
    assert "work waits" not in caplog.text
