"""Budgets, limits, turns, debouncing and pauses hold across processes, and through kills."""

import asyncio
import json
import os
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import accumulate

import pytest

from fiamme import Agent
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.reports.status import status_report
from fiamme.client import core_of
from tests.support import eventually

pytestmark = pytest.mark.once_only


async def opened(world, gate="go"):
    await eventually(lambda: world.count(gate), 100)


def caller(world, **options):
    """A job is one paid call. `many` asks for that many of them at once."""
    agent = Agent("caller")

    async def pay(job, ctx):
        async def call():
            entry = job | {"at": time.monotonic(), "pid": os.getpid(), "tenant": ctx.tenant}
            world.add("calls", json.dumps(entry))
            await (opened(world) if job.get("gated") else asyncio.sleep(job.get("takes", 0)))
            ctx.spend(cost=job.get("cost", 0))
            world.add("ends", json.dumps(entry | {"at": time.monotonic()}))

        await ctx.step(f"call {job['n']}", call, limit=job.get("limit"), reserve=job.get("reserve"))

    @agent.on("jobs", **options)
    async def one(job: dict, ctx):
        await pay(job, ctx)

    @agent.on("many")
    async def many(order: dict, ctx):
        work = jobs(order["count"], **order["job"])
        if order["by"] == "ctx.gather":
            await ctx.gather("all", "jobs", work)
        else:
            await asyncio.gather(*(pay(job, ctx) for job in work))
        await ctx.step("sum up", list)

    return agent


def jobs(count, **fields):
    return [{"n": n, **fields} for n in range(count)]


def calls(site, name="calls"):
    return sorted(map(json.loads, site.world.entries(name)), key=lambda call: call["at"])


def spent(site):
    return sum(call["cost"] for call in calls(site, "ends"))


async def replicas(site, count, make=caller, **options):
    workers = [site.start(partial(make, **options)) for _ in range(count)]
    return [await worker.ready() for worker in workers]


async def stored(site, rows, count):
    await eventually(lambda: site.count(rows) == count, 60)


@pytest.fixture
def site_with(nats, ledger, open_site):
    return partial(open_site, nats.url, ledger)


@pytest.mark.parametrize("by", ["asyncio.gather", "ctx.gather"])
async def test_a_hundred_reservations_stay_within_the_budget(site_with, by):
    site = await site_with(loops={"max_cost": 0.5})
    await replicas(site, 2, concurrency=4)
    job = {"reserve": {"cost": 0.2}}

    await site.bus.request("many", {"by": by, "count": 20, "job": job | {"cost": 0.01}}, timeout=60)
    assert spent(site) == pytest.approx(0.2) and await site.bus.incidents() == []

    await site.bus.publish("many", {"by": by, "count": 100, "job": job | {"cost": 0.2}})
    [incident] = await eventually(site.bus.incidents)
    await site.settled()
    assert spent(site) == pytest.approx(0.2 + 0.4)
    assert incident.kind == "budget" and "0.4 of 0.5, and a step reserves 0.2" in incident.reason
    await stored(site, "fiamme.permits", 0)


@pytest.mark.parametrize(("by", "unknown"), [("asyncio.gather", 100), ("ctx.gather", 8)])
async def test_with_no_reservation_the_incident_has_the_true_total(site_with, by, unknown):
    site = await site_with(loops={"max_cost": 0.5})
    await replicas(site, 2, concurrency=4)
    await site.bus.publish("many", {"by": by, "count": 100, "job": {"cost": 0.05, "takes": 0.02}})
    await eventually(site.bus.incidents)
    await site.settled()

    [incident] = await site.bus.incidents()
    assert 0.5 <= spent(site) + 1e-9 <= max(0.5, unknown * 0.05) + 0.051
    assert incident.evidence["total"] == pytest.approx(spent(site))


def fullest_window(times, seconds):
    return max(sum(start <= at < start + seconds for at in times) for start in times)


@pytest.mark.parametrize("limit", [{"rate": "20/s"}, {"tokens": "1000/s"}], ids=["rate", "tokens"])
async def test_four_replicas_fill_a_window_and_never_pass_it(site_with, limit):
    site = await site_with(limits={"api": limit})
    await replicas(site, 4, concurrency=2)
    await site.bus.publish_many("jobs", jobs(45, limit="api", reserve={"tokens": 50}))
    await site.seen("calls", 45)
    await site.settled()

    assert len(calls(site)) == 45 and len({call["pid"] for call in calls(site)}) > 1
    assert 18 <= fullest_window([call["at"] for call in calls(site)], 1.0) <= 20


def most_at_once(site, kills):
    """A killed process's calls end when it is killed."""
    ended = {(end["n"], end["pid"]): end["at"] for end in calls(site, "ends")}
    changes = [(call["at"], 1) for call in calls(site)]
    changes += [(ended.get((c["n"], c["pid"])) or kills[c["pid"]], -1) for c in calls(site)]
    return max(accumulate(change for _, change in sorted(changes)))


async def test_kills_inside_steps_leak_no_place_and_no_reservation(site_with):
    tenants = {"*": {"max_cost": "1000/week"}}
    site, kills = await site_with(limits={"api": {"concurrency": 8}}, tenants=tenants), {}
    workers = {worker.pid: worker for worker in await replicas(site, 4)}
    work = jobs(40, limit="api", reserve={"cost": 1}, gated=True)
    await site.bus.publish_many("jobs", work, tenant="acme")

    def live():
        return [call["pid"] for call in calls(site) if call["pid"] not in kills]

    for _ in range(2):
        await eventually(lambda: len(live()) >= 8)
        victim = workers[live()[0]]
        kills[victim.pid] = time.monotonic()
        victim.kill()
    await eventually(lambda: len(live()) >= 8)
    site.world.add("go", 1)
    await site.settled()

    assert most_at_once(site, kills) == 8
    assert sorted(end["n"] for end in calls(site, "ends")) == list(range(40))
    await stored(site, "fiamme.permits", 0)


async def test_a_large_step_gets_its_turn_and_one_that_cannot_fit_is_refused(site_with):
    site = await site_with(limits={"api": {"tokens": "100/300ms", "concurrency": 1}})
    await replicas(site, 2, concurrency=2)
    small = jobs(30, limit="api", reserve={"tokens": 20}, gated=True)
    await site.bus.publish_many("jobs", small[:10])
    await site.bus.publish("jobs", {"n": "large", "limit": "api", "reserve": {"tokens": 100}})
    await site.bus.publish_many("jobs", small[10:])
    await site.bus.publish("jobs", {"n": "huge", "limit": "api", "reserve": {"tokens": 101}})
    [incident] = await eventually(site.bus.incidents)
    assert "can never fit" in incident.reason

    await stored(site, "fiamme.permits", 31)
    site.world.add("go", 1)
    await site.seen("calls", 12)
    assert "large" in [call["n"] for call in calls(site)][:12]


async def test_a_quiet_tenant_starts_within_a_few_turns(site_with):
    site = await site_with()
    await replicas(site, 2, concurrency=1, fair=True)
    await site.bus.publish_many("jobs", jobs(1000, gated=True, takes=0.01), tenant="noisy")
    await site.seen("calls", 2)
    await site.bus.publish("jobs", {"n": 0}, tenant="quiet")
    await stored(site, "fiamme.work", 1001)
    site.world.add("go", 1)

    await site.seen("calls", 10)
    assert "quiet" in [call["tenant"] for call in calls(site)][:6]


def head_start(job):
    return "10m" if job["n"] == "urgent" else 0


async def test_an_urgent_message_goes_next_under_a_rate_limit(site_with):
    site = await site_with(limits={"api": {"rate": "50/300ms", "concurrency": 1}})
    await replicas(site, 2, priority=head_start)
    await site.bus.publish_many("jobs", jobs(60, limit="api", gated=True))
    await site.seen("calls")
    await site.bus.publish("jobs", {"n": "urgent", "limit": "api"})
    await stored(site, "fiamme.permits", 61)
    site.world.add("go", 1)
    await site.settled(60)

    assert calls(site)[1]["n"] == "urgent" and len(calls(site)) == 61


async def test_a_tenant_past_its_budget_goes_on_when_its_day_turns(site_with):
    turns = (datetime.now(UTC) + timedelta(seconds=10)).replace(microsecond=0)
    in_kolkata = turns + timedelta(hours=5, minutes=30)
    day = {"timezone": "Asia/Kolkata", "day_starts": f"{in_kolkata:%H:%M:%S}"}
    site = await site_with(tenants={"*": {"max_cost": "20/day"}}, **day)
    await replicas(site, 2, concurrency=1)
    await site.bus.publish_many("jobs", jobs(4, cost=8, reserve={"cost": 8}), tenant="spender")
    await stored(site, "fiamme.work WHERE state = 'held'", 2)
    await site.bus.request("jobs", {"n": 0, "cost": 8}, tenant="other")

    [incident] = await site.bus.incidents()
    assert "spender has cost 16 of 20" in incident.reason
    assert incident.evidence["until"] == turns.timestamp()
    await site.seen("ends", 5)
    assert datetime.now(UTC) >= turns
    assert len(await site.bus.incidents(include_settled=True)) == 1
    await site.settled()
    today = (await status_of(site)).spent_today
    assert [(each.tenant, each.cost) for each in today] == [("spender", 16)]


def chat(world):
    agent = Agent("chat")

    @agent.on("said", serial=lambda n: "room", debounce="200ms")
    async def answer(n: int, ctx):
        world.add("batches", [*ctx.earlier, n])
        await opened(world)
        world.add("answered", [*ctx.earlier, n])

    return agent


async def test_a_burst_is_answered_once_through_kills(site_with):
    site = await site_with()
    await site.bus.publish_many("said", range(3))
    await site.start(chat, die_at=Failpoint.ACK).ended()
    await site.bus.publish_many("said", [3, 4])
    await asyncio.sleep(0.2)  # the key now looks quiet to the ledger
    [second] = await replicas(site, 1, chat)
    await site.seen("batches")
    await site.bus.publish("said", 5)
    await stored(site, "fiamme.work", 6)
    await replicas(site, 1, chat)
    second.kill()
    await site.seen("batches", 2)
    site.world.add("go", 1)
    await site.settled()

    assert site.world.entries("answered") == ["[0, 1, 2, 3, 4]", "[5]"]
    assert site.count("fiamme.inbox WHERE outcome = 'done'") == 6


async def status_of(site):
    admin = await core_of(site.bus).admin()
    return await status_report(admin.broker, admin.ledger)


async def test_a_pause_outlasts_a_restart_and_nothing_is_pulled(site_with):
    site = await site_with()
    workers = await replicas(site, 2)
    await site.bus.pause("caller")
    await site.bus.publish_many("jobs", jobs(3))
    assert [await worker.stop() for worker in workers] == [0, 0]
    await replicas(site, 2)
    in_ledger = site.count("fiamme.work")
    await site.bus.publish_many("jobs", jobs(6)[3:])
    beat = "SELECT min(seen) FROM fiamme.workers WHERE state = 'running'"
    before = site.query(beat)
    await eventually(lambda: site.query(beat) > before)

    status = await status_of(site)
    assert status.agents[0].paused and status.problems == []
    assert [(each.cause, each.count) for each in status.waiting_for] == [("pause", 6)]
    assert calls(site) == [] and site.count("fiamme.work") == in_ledger
    assert not any(each["num_waiting"] for each in await site.jetstream.consumers(site.stream))
    await site.bus.unpause("caller")
    await site.seen("ends", 6)
