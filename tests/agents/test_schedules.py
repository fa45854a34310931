"""A schedule's concurrency, its deadline, and what a deploy or a wrong clock does to it."""

import asyncio
import time

import pytest

from fiamme import Agent, Reject, Retry, UsageError
from fiamme.bus.store import clock
from fiamme.bus.store.pruning import prune
from fiamme.client import core_of
from fiamme.protocols.settings.rules import Rules
from tests.support import eventually

SECONDLY, YEARLY = "* * * * * *", "0 3 1 1 *"


async def count(rig, bus, where):
    return (await rig.rows(bus, f"SELECT count(*) FROM fiamme.{where}"))[0][0]


async def miss_ticks(rig, bus, agent, seconds):
    async with bus.running(agent):
        pass
    await rig.execute(bus, f"UPDATE fiamme.schedules SET last_tick = last_tick - {seconds}")


async def test_concurrency_holds_across_replicas_and_while_a_run_waits(rig):
    one, two, boss, hand = await rig.bus(), await rig.bus(), Agent("boss"), Agent("hand")
    running, most, done = set(), [], []

    @boss.every(SECONDLY, missed="all", concurrency=2)
    async def sync(tick, ctx):
        running.add(tick)
        most.append(len(running))
        if not ctx.retries:
            raise Retry(after=0.02)
        await ctx.call("import", "rows", tick.isoformat())
        running.discard(tick)
        done.append(tick)

    @hand.on("rows")
    async def rows(when):
        await asyncio.sleep(0.02)

    await miss_ticks(rig, one, boss, 10)
    async with one.running(boss, hand), two.running(boss):
        await eventually(lambda: len(done) >= 10)
    assert max(most) == 2


async def test_a_tick_is_skipped_behind_an_unfinished_run_but_not_behind_a_held_one(rig):
    bus, agent, ticks, release = await rig.bus(), Agent("a"), [], asyncio.Event()

    @agent.every(SECONDLY, overlap="skip")
    async def job(tick):
        ticks.append(tick)
        if len(ticks) == 1:
            await release.wait()
            raise Reject

    async with bus.running(agent):
        await eventually(lambda: count(rig, bus, "inbox WHERE outcome = 'skipped'"))
        release.set()
        await eventually(lambda: len(ticks) > 1)
    assert (ticks[1] - ticks[0]).total_seconds() >= 2


async def test_a_late_run_is_overdue_until_it_is_done(rig):
    bus, agent, release = await rig.bus(), Agent("a"), asyncio.Event()

    @agent.every(SECONDLY, within="700ms", overlap="skip")
    async def job(tick):
        await release.wait()

    async def closed():
        return (await bus.incidents(incident.id))[0].closed

    async with bus.running(agent):
        [incident] = await eventually(bus.incidents)
        assert (incident.kind, incident.state) == ("overdue", "observed")
        release.set()
        await eventually(closed)


@pytest.mark.parametrize("renamed", [False, True])
async def test_an_edited_cron_keeps_its_run_or_reports_it(rig, renamed):
    bus, ticks = await rig.bus(), []

    def version(cron, name):
        async def job(tick):
            ticks.append((cron, tick))
            if cron == SECONDLY:
                raise Retry(after=0.1)

        agent, job.__name__ = rig.listener(">", "billing")[0], name
        agent.every(cron)(job)
        return agent

    async with bus.running(version(SECONDLY, "bill")):
        await eventually(lambda: ticks)
    await bus.serve(version(YEARLY, "other" if renamed else "bill"), until_idle=True)
    assert ((YEARLY, ticks[0][1]) in ticks) != renamed
    assert [each.kind for each in await bus.incidents()] == ["unattended"] * renamed
    async with bus.running(version(SECONDLY, "bill")):
        assert not await bus.incidents()


async def test_a_jump_of_the_clock_is_believed_only_once_it_has_lasted(rig, monkeypatch):
    bus, (agent, _), week = await rig.bus(), rig.listener("in"), 8 * 86400
    await bus.publish("in", 1)
    await bus.serve(agent, until_idle=True)
    ledger = (await core_of(bus).admin()).ledger
    await ledger.write(clock.read)
    # Moving the ledger's past back is the same as moving its clock ahead.
    await rig.execute(bus, f"UPDATE fiamme.inbox SET kept_from = kept_from - {week}")
    await rig.execute(
        bus,
        f"UPDATE fiamme.clocks SET seen = seen - {week}, trusted_offset = trusted_offset - {week}, "
        f"latest_offset = latest_offset - {week}",
    )
    await prune(ledger, Rules())
    assert (await ledger.write(clock.read)).jumped and await count(rig, bus, "inbox") == 1
    await rig.execute(bus, "UPDATE fiamme.clocks SET machine = 'before a reboot'")
    await rig.execute(bus, f"UPDATE fiamme.clocks SET seen = seen - {week}")
    await prune(ledger, Rules())
    assert await count(rig, bus, "inbox") == 1
    monkeypatch.setattr(clock, "SETTLE_SECONDS", 0.0)
    await prune(ledger, Rules())
    assert await count(rig, bus, "inbox") == 0


async def test_times_that_were_written_under_a_fast_clock_stop_nothing(rig):
    bus, agent, ticks, week = await rig.bus(), Agent("a"), [], 8 * 86400

    @agent.every(SECONDLY)
    async def job(tick, ctx):
        ticks.append(tick.timestamp())
        if len(ticks) == 1:
            raise Retry(after=0.5)

    async with bus.running(agent):
        await eventually(lambda: ticks)
    written = {"schedules": "last_tick", "work": "due", "events": "time", "workers": "seen"}
    for table, column in written.items():
        await rig.execute(bus, f"UPDATE fiamme.{table} SET {column} = {column} + {week}")
    restarted = time.time()
    async with bus.running(agent):
        await eventually(lambda: ticks[-1] > restarted)
    assert ticks[1] == ticks[0]


@pytest.mark.parametrize("options", [{"overlap": "allow"}, {"within": 0}, {"within": "soon"}])
def test_a_wrong_option_is_refused_by_name(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Agent("a").every(SECONDLY, **options)
