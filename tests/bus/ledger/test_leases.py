"""A healthy replica keeps its lease and its effects, whatever else the ledger goes through."""

import asyncio
import os
from functools import partial

import pytest

from fiamme import Agent
from fiamme.bus.ledger import ledger as ledger_module
from fiamme.bus.ledger import postgres as driver
from fiamme.bus.store import claims
from tests.chaos.cluster import through
from tests.chaos.patches import on_another_host, replace
from tests.support import Proxy, eventually

LEASE = 2.0
OPTIONS = {"lease": f"{LEASE}s", "patches": [on_another_host]}


def cashier(world):
    agent = Agent("cashier", schema="CREATE TABLE IF NOT EXISTS accounts AS SELECT 0 AS n")

    async def charge():
        world.add("begun", os.getpid())
        await eventually(lambda: world.count("go"), 100)

    async def check():
        world.add("checked", os.getpid())

    @agent.on("pay", concurrency=1)
    async def pay(n: int, ctx):
        world.add("started", n)
        await ctx.effect("charge", charge, key="order", check=check)

    @agent.on("count")
    async def count(n: int, ctx):
        ctx.db.stage("UPDATE accounts SET n = n + 1")

    return agent


async def one_inside_and_one_waiting(site, first, second):
    """`first` and `second` start a replica each."""
    await site.bus.publish("pay", 1)
    await first(cashier).ready()
    await site.seen("begun")
    await second(cashier).ready()
    await site.bus.publish("pay", 2)
    await site.seen("started", 2)


async def finishes_with_one_charge(site):
    site.world.add("go", 1)
    await site.settled()
    assert (site.world.count("begun"), site.world.count("checked")) == (1, 0)
    assert site.count("fiamme.events WHERE kind = 'takeover'") == 0


async def beats(site, count):
    """Until some replica has renewed its lease that many times."""
    seen = set()
    newest = "SELECT floor(max(seen) * 2) FROM fiamme.workers"
    await eventually(lambda: seen.update(site.query(newest)) or len(seen) > count)


@pytest.mark.parametrize("trouble", [Proxy.cut, Proxy.blackhole])
async def test_the_first_replica_back_from_an_outage_waits_for_the_others(
    postgres, postgres_site, trouble
):
    site = postgres_site
    with Proxy(postgres.port) as slow, Proxy(postgres.port) as quick:
        starts = [
            partial(site.start, ledger=through(proxy, site.ledger), **OPTIONS)
            for proxy in (slow, quick)
        ]
        await one_inside_and_one_waiting(site, *starts)

        trouble(slow), trouble(quick)
        await eventually(lambda: not site.count("fiamme.workers WHERE expires > " + NOW))
        quick.heal()
        await starts[1](cashier).ready()  # a new replica has not seen the outage
        await beats(site, 1)
        slow.heal()

        await finishes_with_one_charge(site)


NOW = "extract(epoch FROM now())"


def patient_statements():
    replace(driver, "LOCK_WAIT_SECONDS", 60)


async def test_a_row_that_the_application_keeps_locked(postgres_site, application):
    site = postgres_site
    start = partial(site.start, lease="1s", patches=[on_another_host, patient_statements])
    await one_inside_and_one_waiting(site, start, start)

    with application.transaction():
        application.execute("SELECT 1 FROM accounts FOR UPDATE")
        await site.bus.publish_many("count", range(40))
        await beats(site, 5)

    await finishes_with_one_charge(site)
    assert site.query("SELECT n FROM accounts") == [(40,)]


def slow_intake():
    receive = claims.receive

    def slowly(tx, batches):
        if batches[0][0].envelope.subject == "count":
            tx.database.run_sql("SELECT pg_sleep(2.5)", {})
        return receive(tx, batches)

    replace(claims, "receive", slowly)


def no_own_connection():
    replace(ledger_module.Ledger, "beat", lambda ledger: ledger.write(lambda tx: None))


@pytest.mark.parametrize("patches", [[], [no_own_connection]], ids=["as it is", "without"])
async def test_a_long_write_of_its_own_does_not_delay_the_heartbeat(postgres_site, patches):
    site = postgres_site
    await site.start(cashier, lease="1s", patches=[slow_intake, *patches]).ready()
    lapsed = []

    def admitted():
        lapsed.append(site.count(f"fiamme.workers WHERE expires < {NOW}"))
        return site.count("fiamme.inbox")

    await site.bus.publish("count", 1)
    await eventually(admitted)

    assert any(lapsed) == bool(patches)


async def test_sqlite_locked_by_the_application_for_longer_than_a_lease(nats, open_site):
    site = await open_site(nats.url)
    start = partial(site.start, lease="1s", patches=[on_another_host])
    await one_inside_and_one_waiting(site, start, start)

    with site.write_lock():
        await asyncio.sleep(2)

    await site.workers[0].says("past its lease")
    await finishes_with_one_charge(site)
