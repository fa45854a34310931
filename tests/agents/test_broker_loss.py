"""A broker that comes back empty makes no agent skip messages, and no key expire early."""

from contextlib import AsyncExitStack

import pytest

from fiamme import Bus
from fiamme.client import core_of
from tests.bus.operations.commands import ledger_command
from tests.support import eventually

from .conftest import Rig

BILLING = {"pay.>": {"retention": "90d", "dedup_window": "1h"}}


@pytest.fixture
async def site(own_nats, ledger):
    async with AsyncExitStack() as stack:
        yield Rig(stack, own_nats.url, ledger, "fiamme")


async def test_an_agent_that_started_new_takes_what_the_new_broker_accepted(site, own_nats):
    agent, seen = site.listener("job", start="new")
    async with Bus(site.url, ledger=site.ledger) as bus:
        await bus.serve(agent, until_idle=True)
    own_nats.restart_empty()
    bus = await site.bus()
    await bus.publish("job", 1)
    await bus.serve(agent, until_idle=True)
    assert seen == [1]

    await ledger_command("retire", "listener", "--yes", "--url", site.url)
    await bus.publish("job", 2)
    await bus.serve(agent, until_idle=True)
    assert seen == [1]


async def test_the_ledger_restores_rules_that_the_first_to_start_lacks(site, own_nats):
    async with Bus(site.url, ledger=site.ledger, config={"subjects": BILLING}) as bus:
        await bus.serve(site.listener("pay.*", "billing")[0], until_idle=True)
    own_nats.restart_empty()
    bus = await site.bus()
    await bus.serve(site.listener("mail", "mailer")[0], until_idle=True)
    assert core_of(bus).broker.streams.route("pay.order").rule.retention == 90 * 86400


async def test_a_running_worker_restores_its_record_and_its_rules(site, own_nats):
    bus, (agent, seen) = await site.bus(subjects=BILLING), site.listener("pay.*", start="new")
    async with bus.running(agent):
        [record] = await core_of(bus).broker.streams.registry.agents()
        own_nats.restart_empty()
        other = core_of(await site.bus()).broker.streams
        await eventually(lambda: other.route("pay.order").rule.dedup_window == 3600)
        assert await eventually(other.registry.agents) == [record]
        await bus.publish("pay.order", 1)
        await eventually(lambda: seen == [1])


async def test_tenants_are_still_heard(site, own_nats):
    bus, (agent, seen) = await site.bus(), site.listener("job")
    async with bus.running(agent):
        await bus.request("job", 1, tenant="acme")
        own_nats.restart_empty()
        await bus.request("job", 2, tenant="acme")
    assert seen == [1, 2]
