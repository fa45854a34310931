"""Stopping by choice, schedules, and forgetting safely."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from fiamme import Agent, Reject
from fiamme.bus.store import pruning
from fiamme.bus.store.pruning import prune
from fiamme.client import core_of
from fiamme.protocols.settings.rules import Rule, Rules
from fiamme.protocols.wire import headers, identity
from tests.support import eventually


async def test_end_session_spares_only_recipients_and_its_own_descendants(rig, tmp_path):
    bus, elsewhere = await rig.bus(), await rig.bus(ledger=tmp_path / "other.db")
    ender, helper, late, seen = Agent("ender"), Agent("helper"), Agent("late"), []

    @ender.on("work")
    async def work(_, ctx):
        seen.append("work")
        ctx.publish("bye")
        ctx.end_session("finished")

    @helper.on("bye")
    async def bye(_, ctx):
        seen.append("bye")
        ctx.publish("archive")
        ctx.publish("work")

    @helper.on("archive")
    async def archive(_, ctx):
        seen.append("archive")

    @late.on("*")
    async def slow(_, ctx):
        if not ctx.hop:
            seen.append("late work")
            ctx.publish("more")
        assert ctx.subject != "more"

    await bus.publish("work")
    await bus.serve(ender, helper, until_idle=True)
    await elsewhere.serve(late, until_idle=True)
    assert seen == ["work", "bye", "archive", "late work"]
    skipped = "SELECT subject FROM fiamme.inbox WHERE outcome = 'skipped'"
    assert await rig.rows(bus, skipped) == [("work",)]
    assert await rig.rows(elsewhere, skipped) == [("more",)]


async def test_cancel_stops_a_running_session_before_its_next_effect(rig, tmp_path):
    bus, operator = await rig.bus(), await rig.bus(ledger=tmp_path / "other.db")
    agent, started, go_on, posts = Agent("a"), asyncio.Event(), asyncio.Event(), []

    @agent.on("in")
    async def handle(name, ctx):
        started.set()
        await go_on.wait()
        await ctx.effect("post", posts.append, name)

    async with bus.running(agent):
        doomed = await bus.publish("in", "doomed")
        await bus.publish("in", "other")
        await started.wait()
        await operator.cancel(doomed.session)
        await eventually(lambda: rig.rows(bus, "SELECT 1 FROM fiamme.verdicts"))
        go_on.set()
        await eventually(lambda: posts)
    assert posts == ["other"]
    assert await rig.outcomes(bus) == {"done": 1, "skipped": 1}


async def test_replicas_share_each_tick(rig):
    agent, ticks = Agent("nightly"), []

    @agent.every("* * * * * *", timezone="Europe/Rome")
    async def tick(moment, ctx):
        ticks.append((moment, ctx.session))

    async with (await rig.bus()).running(agent), (await rig.bus()).running(agent):
        await eventually(lambda: len(ticks) >= 2)
    moments, sessions = zip(*ticks, strict=True)
    assert len(set(moments)) == len(set(sessions)) == len(ticks)
    assert str(moments[0].tzinfo) == "Europe/Rome"


@pytest.mark.parametrize(("missed", "count"), [("latest", 1), ("all", 3), ("skip", 0)])
async def test_ticks_missed_while_down(rig, missed, count):
    bus, agent, ticks = await rig.bus(), Agent("nightly"), []
    hour = (time.gmtime().tm_hour + 12) % 24

    @agent.every(f"0 {hour} * * *", missed=missed)
    async def tick(moment, ctx):
        ticks.append(moment.timestamp())

    await bus.serve(agent, until_idle=True)
    assert ticks == []
    await rig.execute(bus, "UPDATE fiamme.schedules SET last_tick = last_tick - 3 * 86400")
    for _ in range(2):
        await bus.serve(agent, until_idle=True)
    assert len(ticks) == count and ticks == sorted(ticks)
    assert all(time.time() - latest < 86400 for latest in ticks[-1:])


async def test_pruning_keeps_incidents_open_periods_and_effect_keys(rig):
    bus, agent, seen = await rig.bus(), Agent("a"), []

    @agent.on("in")
    async def handle(name, ctx):
        if name == "bad":
            raise Reject
        seen.append(name)
        await ctx.step("think", list)
        await ctx.effect("log", list)
        await ctx.effect("post", list, key="for good")

    before = time.time()
    await bus.publish_many("in", ["plain", "plain", "bad"])
    await bus.publish("in", "weekly", period="week")
    await bus.serve(agent, until_idle=True)
    await rig.outlast(1)
    await prune((await core_of(bus).admin()).ledger, Rules(default=Rule(retention=0.1)))

    async def count(table):
        return (await rig.rows(bus, f"SELECT count(*) FROM fiamme.{table}"))[0][0]

    # The weekly message keeps its step and the records of its two effects.
    tables = ("inbox", "steps", "effects", "sessions", "duplicates", "work")
    assert [await count(table) for table in tables] == [1, 3, 2, 2, 0, 1]

    # An outbox row from long ago could be a message that the inbox has forgotten.
    old = identity.task("in", b"old", "text/plain", round(before, 6))
    await core_of(bus).broker.publisher.send([core_of(bus).broker.prepare(old, b"old")])
    await bus.serve(agent, until_idle=True)
    stale, failed = await bus.incidents()
    assert (stale.kind, failed.kind, "old" in seen) == ("stale", "failed", False)
    assert headers.format_time(old.time) in stale.reason
    await bus.resume(stale.id)
    await bus.serve(agent, until_idle=True)
    assert seen.count("old") == 1


async def test_pruning_does_not_rest_while_the_inbox_grows(rig, monkeypatch):
    monkeypatch.setattr(pruning, "CHUNK", 5)
    monkeypatch.setattr(pruning, "LARGEST_CHUNK", 10)
    monkeypatch.setattr(pruning, "BURST_ROWS", 6)
    monkeypatch.setattr(pruning, "REST_PER_SECOND_OF_WORK", 1e9)
    bus, (agent, seen) = await rig.bus(), rig.listener("in")
    ledger = (await core_of(bus).admin()).ledger

    async def handle(count):
        await bus.publish_many("in", range(len(seen), len(seen) + count))
        await bus.serve(agent, until_idle=True)

    async def write_among_deliveries(logic, **options):
        await handle(12)
        return await ledger.write(logic, **options)

    await handle(20)
    age = "UPDATE fiamme.inbox SET kept_from = kept_from - 7200"
    await ledger.write(lambda tx: tx.database.run_sql(age, {}))
    busy = SimpleNamespace(read=ledger.read, chore=write_among_deliveries)
    await prune(busy, Rules(default=Rule(retention=3600)))
    assert await rig.rows(bus, "SELECT count(*) FROM fiamme.inbox") == [(len(seen) - 20,)]


async def test_a_worker_prunes_in_the_background(lite):
    bus = await lite.bus(defaults={"retention": "500ms"})
    agent, seen = lite.listener("in")

    async with bus.running(agent):
        await bus.publish("in", 1)
        await eventually(lambda: lite.rows(bus, "SELECT 1 FROM fiamme.horizons"))
    assert seen == [1] and await lite.outcomes(bus) == {}


async def test_agents_that_keep_saying_goodbye_stop(lite):
    bus, agent, hops = await lite.bus(), Agent("polite"), []

    @agent.on("bye")
    async def bye(text, ctx):
        hops.append(ctx.hop)
        ctx.publish("bye", text)
        ctx.end_session("done")

    await bus.publish("bye", "Goodbye!")
    await bus.serve(agent, until_idle=True)
    assert hops == [0, 1] and await bus.incidents() == []
