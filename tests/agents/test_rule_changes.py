"""Dedup windows by subject, and changing them while messages wait."""

import pytest

from fiamme import Agent, FiammeError
from fiamme.agents.worker import registration
from fiamme.client import core_of
from tests.support import eventually

ORDERS = {"orders.>": {"dedup_window": "100ms"}, "orders.refund": {"dedup_window": "24h"}}


async def stream_config(bus, subject):
    broker = core_of(bus).broker
    await broker.streams.load()
    name = broker.names.stream(broker.streams.route(subject)[0].name)
    return (await broker.jetstream.stream_info(name))["config"]


async def test_the_broker_enforces_the_most_specific_window(lite):
    bus = await lite.bus(subjects=ORDERS)
    subjects = ["orders.new", "orders.refund", "other"]
    for subject in subjects:
        await bus.publish(subject, 1)
    await lite.outlast(0.1)
    assert [(await bus.publish(subject, 1)).duplicate for subject in subjects] == [
        False,
        True,
        True,
    ]


async def test_adding_editing_and_removing_rules_strands_and_doubles_nothing(lite):
    agent, seen = lite.listener("orders.*")
    bystander, _ = lite.listener("nothing", "bystander")
    edited = {"orders.refund": {"dedup_window": "1h"}}
    for number, subjects in enumerate([{}, ORDERS, edited, {}]):
        bus = await lite.bus(subjects=subjects)
        await bus.serve(bystander, until_idle=True)
        await bus.publish("orders.refund", number)
        await bus.publish("orders.new", 10 + number)
    await bus.serve(agent, until_idle=True)
    assert sorted(seen) == [0, 1, 2, 3, 10, 11, 12, 13]


async def test_a_running_agent_and_publisher_follow_a_new_rule(lite):
    old = await lite.bus()
    agent, seen = lite.listener("orders.*")
    async with old.running(agent):
        new = await lite.bus(subjects=ORDERS)
        await core_of(new).broker.streams.apply()
        await new.publish("orders.refund", "new")
        await eventually(lambda: seen == ["new"])
        await eventually(lambda: core_of(old).broker.streams.rules.subjects)
        assert (await old.publish("orders.refund", "new")).duplicate


async def test_a_publisher_with_old_settings_changes_nothing(lite):
    await lite.bus(subjects=ORDERS)
    stale = await lite.bus(subjects={"orders.refund": {"dedup_window": "1s"}})
    await stale.publish("orders.refund", 1)
    assert (await stream_config(stale, "orders.refund"))["duplicate_window"] == 86_400 * 10**9


async def test_only_apply_shortens_retention(lite, caplog):
    await lite.bus(defaults={"retention": "7d"})
    bus = await lite.bus(defaults={"retention": "1h", "dedup_window": "5s"})
    await bus.serve(lite.listener("a")[0], until_idle=True)
    config = await stream_config(bus, "a")
    assert (config["max_age"], config["duplicate_window"]) == (7 * 86_400 * 10**9, 5 * 10**9)
    assert "subjects --apply" in caplog.text
    await core_of(bus).broker.streams.apply(shorten=True)
    assert (await stream_config(bus, "a"))["max_age"] == 3600 * 10**9


async def test_widening_a_pattern_repeats_nothing_and_skips_nothing(rig):
    bus = await rig.bus()
    await bus.publish("orders.new", "new")
    await bus.publish("orders.refund", "refund")
    narrow, first = rig.listener("orders.new", "clerk")
    await bus.serve(narrow, until_idle=True)
    wide, second = rig.listener("orders.>", "clerk")
    await bus.serve(wide, until_idle=True)
    assert (first, second) == (["new"], ["refund"])
    assert await rig.duplicates(bus) == {}


async def test_a_message_goes_to_the_most_specific_handler_only(rig):
    bus, agent, seen = await rig.bus(), Agent("clerk"), []
    for pattern in (">", "orders.refund", "orders.*"):

        @agent.on(pattern)
        async def handle(_, ctx, pattern=pattern):
            seen.append((ctx.subject, pattern))

    for subject in ("orders.refund", "orders.new", "mail"):
        await bus.publish(subject)
    await bus.serve(agent, until_idle=True)
    assert sorted(seen) == [("mail", ">"), ("orders.new", "orders.*"), ("orders.refund",) * 2]


@pytest.mark.parametrize("tenant", [None, "acme"])
async def test_a_renamed_agent_must_say_where_it_starts(lite, monkeypatch, tenant):
    bus = await lite.bus()
    await bus.publish("orders", "old", tenant=tenant)
    await bus.serve(lite.listener("orders", "clerk")[0], until_idle=True)
    recent, seen = lite.listener("orders", "recent")
    await bus.serve(recent, until_idle=True)
    assert seen == ["old"]

    monkeypatch.setattr(registration, "HISTORY_SECONDS", 0)
    with pytest.raises(FiammeError, match='start="all"'):
        await bus.serve(lite.listener("*", "renamed")[0], until_idle=True)
    newcomer, fresh = lite.listener("*", "newcomer", start="new")
    await bus.serve(newcomer, until_idle=True)
    await bus.publish("orders", "new", tenant=tenant)
    everything, all_seen = lite.listener("*", "everything", start="all")
    await bus.serve(newcomer, everything, until_idle=True)
    assert (fresh, all_seen) == (["new"], ["old", "new"])


async def test_a_replica_with_another_ledger_is_refused(rig, tmp_path):
    agent, _ = rig.listener("orders")
    await (await rig.bus()).serve(agent, until_idle=True)
    with pytest.raises(FiammeError, match="keeps its history in the ledger"):
        await (await rig.bus(ledger=tmp_path / "other.db")).serve(agent, until_idle=True)


async def test_another_services_settings_make_no_key_expire_early(lite, caplog):
    short = {"retention": "100ms"}
    pay = {"pay.>": {"retention": "1h", "dedup_window": "100ms"}}
    billing, (agent, seen) = await lite.bus(defaults=short, subjects=pay), lite.listener("pay.*")
    await billing.publish("pay.order", 1, key="order")
    await billing.serve(agent, until_idle=True)
    mailer = await lite.bus(defaults=short)
    await lite.outlast(0.1)
    async with mailer.running(agent):
        assert not (await mailer.publish("pay.order", 2, key="order")).duplicate
        await eventually(lambda: lite.duplicates(mailer))
    assert seen == [1] and "retention of pay.> stays 1h" in caplog.text
