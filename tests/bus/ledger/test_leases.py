"""A healthy replica keeps its lease and its effects, whatever else the ledger goes through."""

import asyncio
import os
from functools import partial

import pytest

from fiamme import Agent
from fiamme.bus.ledger import ledger as ledger_module
from fiamme.bus.ledger import postgres as driver
from fiamme.bus.ledger.blocking import SyncLedger
from fiamme.bus.ledger.sqlite import Sqlite
from fiamme.bus.store import claims
from fiamme.bus.store.leases import Lease
from tests.chaos.cluster import through
from tests.chaos.patches import on_another_host, replace
from tests.support import Proxy, eventually

NOW = "extract(epoch FROM now())"
OPTIONS = {"lease": "3s", "patches": [on_another_host]}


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
        await eventually(lambda: not site.count(f"fiamme.workers WHERE expires > {NOW}"))
        quick.heal()
        await starts[1](cashier).ready()  # a new replica has not seen the outage, and polls at once
        slow.heal()

        await finishes_with_one_charge(site)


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


def renewing(ledger, seconds):
    """A lease, and a function that commits for it and gives its row's `seen`."""
    lease = Lease(seconds)

    def renew():
        ledger.write(lease.before_commit)
        return ledger.read(lambda tx: tx.run("lock_worker", id=lease.id))[0][3]

    return lease, renew


def test_on_postgres_every_commit_renews_so_that_it_meets_any_takeover(database):
    with SyncLedger(database, "fiamme") as ledger:
        _, renew = renewing(ledger, 3600)

        assert renew() < renew()


def test_a_silent_worker_is_gone_only_after_a_whole_lease_without_an_outage(tmp_path, monkeypatch):
    silent = [("other", "", 1, 0.0, 6.0)]
    with SyncLedger(str(tmp_path / "ledger.db"), "fiamme") as ledger:
        lease, renew = renewing(ledger, 6)

        def is_gone_after(*times):
            for now in times:
                monkeypatch.setattr(Sqlite, "now", lambda _, now=now: now)
                renew()
            return bool(lease.departed(silent, times[-1]))

        assert not is_gone_after(100, 102, 104)
        assert not lease.departed(silent, 110)  # the outage may still last
        assert not is_gone_after(110, 112, 114)
        assert is_gone_after(116)
        assert is_gone_after(120)  # after eight renewals, gaps no longer excuse it
