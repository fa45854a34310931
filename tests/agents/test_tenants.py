"""Whose work it is: `tenant=`, `meta=`, `budget=` and `delay=`."""

import asyncio
import logging
import sqlite3
import time
from contextlib import closing

import pytest
from nats import connect
from opentelemetry import baggage, context
from opentelemetry.trace import TraceState

from fiamme import Agent, TaskFailed, UsageError
from fiamme.bus.reports.backlog import backlogs
from fiamme.client import core_of
from fiamme.protocols.wire.fingerprints import fingerprint
from fiamme.testing import Harness
from tests.bus.operations.commands import ledger_command
from tests.support import eventually

META = {"token": "s3cret&= é\r\n", "empty": ""}


def recorder(pattern, **options):
    agent, seen = Agent("recorder"), []

    @agent.on(pattern, **options)
    async def record(payload, ctx):
        seen.append((ctx.tenant, payload))
        return ctx.tenant

    return agent, seen


@pytest.mark.parametrize("options", [{}, {"key": 1}, {"period": "week"}], ids=str)
async def test_tenants_share_no_duplicates(rig, options):
    bus, (agent, seen) = await rig.bus(), recorder("jobs")
    for repeat in (False, True):
        for tenant in (None, "acme", "Zoë & co"):
            assert (await bus.publish("jobs", 1, tenant=tenant, **options)).duplicate is repeat
    await bus.serve(agent, until_idle=True)
    assert sorted(seen, key=str) == [("Zoë & co", 1), ("acme", 1), (None, 1)]


async def test_a_tenant_gets_only_its_own_stored_answer_and_signal(rig):
    bus, agent = await rig.bus(), Agent("desk")

    @agent.on("jobs")
    async def ask(payload, ctx):
        return [ctx.tenant, await ctx.wait("approval", 1)]

    for tenant in ("a", "b", None):
        await bus.signal("approval", 1, f"for {tenant}", tenant=tenant)
    async with bus.running(agent):
        for tenant in ("a", "b", None) * 2:
            assert await bus.request("jobs", key=1, tenant=tenant) == [tenant, f"for {tenant}"]


async def test_a_handlers_keyed_publish_is_its_tenants(lite):
    bus, (agent, seen) = await lite.bus(), recorder("second")

    @agent.on("first")
    async def forward(payload, ctx):
        ctx.publish("second", payload, key="k")

    for tenant in "ab":
        await bus.publish("first", 1, tenant=tenant)
    await bus.serve(agent, until_idle=True)
    assert sorted(seen) == [("a", 1), ("b", 1)]
    assert (await bus.publish("second", 1, key="k", tenant="a")).duplicate


async def test_a_keyed_effect_is_done_for_each_tenant_unless_it_was_done_for_none(rig):
    bus, agent, paid = await rig.bus(), Agent("payer"), []

    @agent.on("pay")
    async def pay(key, ctx):
        before = await ctx.already("pay", key)
        result = await ctx.effect(
            "pay", lambda: paid.append((ctx.tenant, key)) or ctx.tenant, key=key
        )
        return before, result, ctx.effect_key("pay", key)

    async with bus.running(agent):
        own = [await bus.request("pay", "x", tenant=t) for t in ("a", "b", "a", None, "b")]
        shared = [await bus.request("pay", "y", tenant=t) for t in (None, "a")]
    assert paid == [("a", "x"), ("b", "x"), (None, "x"), (None, "y")]
    assert [r[:2] for r in own] == [
        [False, "a"],
        [False, "b"],
        [True, "a"],
        [False, None],
        [True, "b"],
    ]
    assert len({r[2] for r in own}) == 3
    assert own[3][2] == fingerprint("effect", rig.namespace, "payer", "pay", "1", "x")
    assert shared[1][:2] == [True, None]


@pytest.mark.parametrize("happened", [True, False])
async def test_an_effect_in_doubt_for_no_tenant_holds_a_tenants(rig, happened):
    bus, agent, paid = await rig.bus(), Agent("payer"), []

    def transfer(tenant):
        if tenant is None:
            raise TimeoutError
        paid.append(tenant)

    @agent.on("pay")
    async def pay(payload, ctx):
        await ctx.effect("pay", transfer, ctx.tenant, key="x")

    async with bus.running(agent):
        for tenant in (None, "a"):
            with pytest.raises(TaskFailed):
                await bus.request("pay", tenant=tenant)
    [incident] = await bus.incidents()
    assert [message.tenant for message in incident.messages] == [None, "a"]
    await bus.resume(incident.id, happened=happened)
    await bus.cancel(incident.messages[0].session)
    await bus.serve(agent, until_idle=True)
    assert paid == ([] if happened else ["a"])


async def test_tenants_do_not_queue_behind_each_others_serial_keys(rig):
    bus, agent, both = await rig.bus(), Agent("serial"), asyncio.Barrier(2)

    @agent.on("jobs", serial=lambda _: "same", concurrency=2)
    async def meet(payload, ctx):
        await both.wait()

    async with bus.running(agent):
        await asyncio.gather(*(bus.request("jobs", tenant=t, timeout=20) for t in "ab"))
    assert await rig.outcomes(bus) == {"done": 2}


async def test_all_reaches_the_tenth_hop_a_sub_task_and_a_token(rig):
    bus, agent, seen = await rig.bus(), Agent("chain"), {}

    @agent.on("hop.*")
    async def hop(n, ctx):
        seen[n] = ctx.tenant, dict(ctx.meta), baggage.get_baggage("user")
        if n < 10:
            ctx.publish(f"hop.{n + 1}", n + 1, progress=True)
        elif n == 10:
            await ctx.call("sub", "hop.sub", 11)
            seen["token"] = ctx.token

    attached = context.attach(baggage.set_baggage("user", "ann b"))
    await bus.publish("hop.0", 0, tenant="acme", meta=META)
    context.detach(attached)
    await bus.serve(agent, until_idle=True)
    token = seen.pop("token")
    await bus.publish("hop.back", 12, cause=token, meta={"more": "1"})
    await bus.serve(agent, until_idle=True)
    assert seen.pop(12) == ("acme", META | {"more": "1"}, "ann b")
    assert seen == dict.fromkeys(range(12), ("acme", META, "ann b"))
    with pytest.raises(UsageError, match="tenant cannot change"):
        await bus.publish("hop.back", 12, cause=token, tenant="other")


async def test_meta_is_no_part_of_identity(lite):
    bus = await lite.bus()
    await bus.publish("jobs", 1, meta={"a": "1"})
    assert (await bus.publish("jobs", 1, meta={"a": "2"})).duplicate


async def test_an_incident_names_the_tenant_and_not_the_meta(rig, caplog):
    caplog.set_level(logging.DEBUG, "fiamme")
    bus, (agent, seen) = await rig.bus(), recorder("fiamme.incidents.*")

    @agent.on("jobs", attempts=2)
    async def fail(payload, ctx):
        raise ValueError("no")

    await bus.publish("jobs", tenant="acme", meta=META)
    await bus.serve(agent, until_idle=True)
    [incident], [(_, notice)] = await bus.incidents(), seen
    assert incident.tenant == notice["tenant"] == incident.messages[0].tenant == "acme"
    assert "s3cret" not in f"{await bus.incidents(incident.id)} {notice} {caplog.text}"


@pytest.mark.parametrize(
    ("budget", "settings", "steps"),
    [
        ({"cost": 2}, {}, 2),
        ({"tokens": 30}, {"max_tokens": 90}, 3),
        ({"cost": 9}, {"max_cost": 4}, 4),
    ],
)
async def test_the_lower_of_budget_and_settings_holds_a_session(rig, budget, settings, steps):
    bus, agent, spent = await rig.bus(loops=settings), Agent("spender"), []

    @agent.on("spend")
    async def spend(n, ctx):
        spent.append(n)
        ctx.spend(cost=1, tokens=10)
        ctx.publish("spend", n + 1, progress=True)

    await bus.publish("spend", 0, budget=budget)
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert (incident.kind, len(spent)) == ("budget", steps)
    assert ("its own budget" in incident.reason) == ("max_cost" not in settings)


async def test_a_delayed_task_neither_runs_early_nor_blocks_its_key(rig):
    bus, agent, ran = await rig.bus(loops={"max_age": "1s"}), Agent("timer"), {}

    @agent.on("jobs", serial=lambda _: "same", concurrency=1)
    async def note(name, ctx):
        ran[name] = time.time()

    async with bus.running(agent):
        await bus.publish("jobs", "next year", delay="365d")
        await eventually(lambda: rig.rows(bus, "SELECT 1 FROM fiamme.work"))
        await bus.request("jobs", "now")
        published = time.time()
        await bus.request("jobs", "soon", delay=1.5, timeout=1.4)
    await bus.serve(agent, until_idle=True)
    assert list(ran) == ["now", "soon"]
    assert ran["soon"] >= published + 1.5


async def test_a_resumed_task_keeps_its_delay_and_a_cancelled_one_frees_its_key(rig):
    bus = await rig.bus(subjects={"jobs": {"hold_above": "1/h"}})
    agent, seen = recorder("jobs")
    receipts = await bus.publish_many("jobs", [1, 2], key=str, delay="1h")
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    await bus.resume(incident.id)
    await bus.serve(agent, until_idle=True)
    assert seen == []
    await bus.cancel(receipts[0].session)
    async with bus.running(agent):
        assert not (await bus.publish("jobs", 3, key="1")).duplicate
        await eventually(lambda: seen)


async def test_the_test_kit_has_tenants_and_skips_a_delay():
    agent, seen = recorder("jobs")
    async with Harness(agent) as harness:
        await harness.publish("jobs", 1, tenant="acme", delay="2d")
        await harness.settle(advance="1d")
        assert seen == []
        await harness.settle()
        assert seen == [("acme", 1)]
        assert harness.published("jobs") == [1]


async def test_a_plain_client_sets_a_tenant_and_meta(rig):
    bus, agent, seen = await rig.bus(), Agent("plain"), []

    @agent.on("jobs")
    async def note(payload, ctx):
        seen.append((ctx.tenant, dict(ctx.meta)))

    async with await connect(rig.url) as client:
        for tenant in ("a", "a", "Zo%C3%AB", "%00", "x" * 5000, "x" * 5001):
            fields = {"Fiamme-Tenant": tenant, "Fiamme-Key": "k", "Fiamme-Meta": "a=1&b=é"}
            await client.jetstream().publish(f"{rig.namespace}.default.jobs", headers=fields)
    await bus.publish("jobs", key="k", tenant="a", meta={"a": "1", "b": "é"})
    await bus.serve(agent, until_idle=True)
    tenants = {tenant for tenant, _ in seen}
    assert len(seen) == len(tenants) == 5
    assert {"a", "Zoë"} < tenants
    assert all(meta == {"a": "1", "b": "é"} for _, meta in seen)


async def test_a_long_tracestate_loses_whole_entries(lite):
    bus, agent = await lite.bus(), Agent("relay")

    @agent.on("a")
    async def forward(payload, ctx):
        ctx.publish("b")

    state = ",".join(f"v{n}={'x' * 40}" for n in range(14))
    fields = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": state}
    async with await connect(lite.url) as client, bus.running(agent):
        heard = await client.subscribe(f"{lite.namespace}.*.b")
        await client.jetstream().publish(f"{lite.namespace}.default.a", headers=fields)
        sent = (await heard.next_msg(20)).headers["tracestate"]
    assert state.startswith(sent + ",")
    assert len(TraceState.from_header([sent])) == 11


async def test_a_namespace_without_tenants_has_no_more_consumers(lite):
    bus, (agent, _) = await lite.bus(), recorder("jobs")
    broker = core_of(bus).broker
    async with bus.running(agent):
        await bus.request("jobs", meta=META, budget={"cost": 1})
        assert len(await broker.jetstream.consumers(broker.names.stream("default"))) == 1
        assert await bus.request("jobs", tenant=7) == "7"


@pytest.mark.parametrize(
    "options",
    [
        *({"tenant": bad} for bad in ("", "a\nb", "x" * 201, True, 1.5)),
        *({"meta": bad} for bad in ("s3cret", {"a": ["s3cret"]}, {"": "x"}, {"a": "s3cret" * 700})),
        *({"budget": bad} for bad in (5, {"usd": 1}, {"cost": 0}, {"cost": float("nan")})),
        *({"budget": {"tokens": bad}} for bad in (1.5, True, "1")),
        {"delay": "soon"},
    ],
    ids=lambda options: str(options)[:30],
)
async def test_bad_arguments_are_refused(lite, options):
    with pytest.raises(UsageError, match=next(iter(options))) as refusal:
        await (await lite.bus()).publish("jobs", **options)
    assert "s3cret" not in str(refusal.value)


async def test_a_tenants_backlog_is_reported_and_moves_with_the_ledger(lite, tmp_path):
    bus, (agent, seen) = await lite.bus(), recorder("jobs")
    await bus.serve(agent, until_idle=True)
    await bus.publish("jobs", "published", tenant="a")
    with closing(sqlite3.connect(lite.ledger)) as connection, connection:
        await bus.stage(connection, "jobs", "staged", tenant="b")
    assert [backlog.waiting for backlog in await backlogs(core_of(bus).broker, None)] == [1]
    (tmp_path / "fiamme.toml").write_text(f'url = "{lite.url}"\nnamespace = "{lite.namespace}"\n')
    await ledger_command("move", "--to", "new.db", "--ledger", lite.ledger)
    await (await lite.bus(ledger="new.db")).serve(agent, until_idle=True)
    assert sorted(seen) == [("a", "published"), ("b", "staged")]
