"""Which publishes count as the same work, and for how long."""

import msgspec
import pytest

from fiamme import Agent, FiammeError, Reject
from tests.support import eventually

BRIEF = {"dedup_window": "100ms"}


class Order(msgspec.Struct):
    item: str
    count: int


async def test_same_content_in_the_window_is_one_session(rig):
    bus = await rig.bus()
    agent, seen = rig.listener("orders")
    first = await bus.publish("orders", Order("tea", 1))
    again = await bus.publish("orders", {"count": 1.0, "item": "tea"})
    other_intent = await bus.publish("orders", Order("tea", 1), intent="restock")
    await bus.serve(agent, until_idle=True)
    assert (first.duplicate, again.duplicate, other_intent.duplicate) == (False, True, False)
    assert (again.id, again.session) == (first.id, first.session)
    assert len(seen) == 2
    assert await rig.duplicates(bus) == {"broker": 1}


async def test_same_content_after_the_window_is_a_new_session(lite):
    bus = await lite.bus(defaults=BRIEF)
    agent, seen = lite.listener("orders")
    first = await bus.publish("orders", "tea")
    await lite.outlast(0.1)
    later = await bus.publish("orders", "tea")
    await bus.serve(agent, until_idle=True)
    assert not later.duplicate and later.session != first.session
    assert seen == ["tea", "tea"]


async def test_dedup_can_be_off(lite):
    bus = await lite.bus(subjects={"ticks": {"dedup_window": "off"}})
    agent, seen = lite.listener("*")
    for _ in range(2):
        await bus.publish("ticks", "a")
        await bus.publish("orders", "b", dedup=False)
        await bus.publish("ticks", "c", key="k")
    await bus.serve(agent, until_idle=True)
    assert sorted(seen) == ["a", "a", "b", "b", "c"]


@pytest.mark.parametrize("how", [{"key": "k"}, {"period": "week"}, {"key": "k", "period": "week"}])
async def test_keys_and_periods_outlive_the_window(rig, how):
    bus = await rig.bus(defaults=BRIEF)
    agent, seen = rig.listener("orders")
    first = await bus.publish("orders", "tea", **how)
    await bus.serve(agent, until_idle=True)
    await rig.outlast(0.1)
    later = await bus.publish("orders", "coffee" if "key" in how else "tea", **how)
    await bus.publish("orders", "cake", **{**how, "key": "other"})
    await bus.serve(agent, until_idle=True)
    assert (later.duplicate, later.session) == (False, first.session)
    assert seen == ["tea", "cake"]
    assert await rig.duplicates(bus) == {"inbox": 1}


async def test_a_key_belongs_to_its_subject(lite):
    bus = await lite.bus()
    assert not (await bus.publish("a", 1, key="k")).duplicate
    assert not (await bus.publish("b", 1, key="k")).duplicate


async def test_descendants_inherit_session_period_and_intent(lite):
    bus, agent, seen = await lite.bus(), Agent("chain"), []

    @agent.on("hop.*")
    async def hop(_, ctx):
        seen.append((ctx.subject, ctx.hop, ctx.session, ctx.period, ctx.intent))
        if not ctx.hop:
            ctx.publish("hop.two")

    intent = " Scrivi un articolo:\r\n100% 完成 "
    receipt = await bus.publish("hop.one", period="day", intent=intent)
    await bus.serve(agent, until_idle=True)
    period = seen[0][3]
    assert len(period) == len("2026-12-25")
    assert seen == [
        (f"hop.{n}", i, receipt.session, period, intent) for i, n in enumerate(["one", "two"])
    ]


async def test_replies_are_never_deduplicated_by_content_but_are_by_key(rig):
    bus, sender = await rig.bus(), Agent("sender")
    agent, seen = rig.listener("out")

    @sender.on("in")
    async def send(_, ctx):
        ctx.publish("out", "same")
        ctx.publish("out", "same")
        ctx.publish("out", "keyed", key="k")

    await bus.publish_many("in", [1, 2])
    await bus.serve(sender, agent, until_idle=True)
    assert sorted(seen) == ["keyed"] + ["same"] * 4
    assert await rig.duplicates(bus) == {"broker": 1}


async def test_cause_continues_a_chain_once(lite):
    bus, agent, tokens, seen = await lite.bus(defaults=BRIEF), Agent("hooks"), [], []

    @agent.on("ask")
    async def ask(_, ctx):
        tokens.append(ctx.token)

    @agent.on("callback")
    async def callback(payload, ctx):
        seen.append((payload, ctx.session, ctx.hop, ctx.intent))

    root = await bus.publish("ask", intent="ship it")
    await bus.serve(agent, until_idle=True)
    await bus.publish("callback", "paid", cause=tokens[0])
    await lite.outlast(0.1)
    await bus.publish("callback", "paid", cause=tokens[0])
    await bus.publish("callback", "sent", cause=tokens[0])
    await bus.serve(agent, until_idle=True)
    assert seen == [(word, root.session, 1, "ship it") for word in ("paid", "sent")]
    with pytest.raises(FiammeError, match="not a token"):
        await bus.publish("callback", "x", cause=tokens[0][:-9])


async def test_a_cancelled_key_is_free_again_even_inside_the_window(rig):
    bus, agent, seen = await rig.bus(), Agent("picky"), []

    @agent.on("orders")
    async def handle(item: str, ctx):
        if item == "bad":
            raise Reject("no")
        seen.append(item)

    for _ in range(2):
        assert not (await bus.publish("orders", "bad", key="k")).duplicate
        await bus.serve(agent, until_idle=True)
        [incident] = await bus.incidents()
        await bus.cancel(incident.id)
    assert not (await bus.publish("orders", "good", key="k")).duplicate
    assert (await bus.publish("orders", "more", key="k")).duplicate
    await bus.serve(agent, until_idle=True)
    assert seen == ["good"]


async def test_a_task_cancelled_before_any_agent_saw_it_frees_its_key(rig):
    bus = await rig.bus()
    agent, seen = rig.listener("orders")
    receipt = await bus.publish("orders", "wrong", key="k")
    await bus.cancel(receipt.session[:10])
    assert not (await bus.publish("orders", "right", key="k")).duplicate
    await bus.serve(agent, until_idle=True)
    assert seen == ["right"]


async def test_a_key_reused_after_retention_is_new_work_for_its_descendants(rig):
    bus, relay = await rig.bus(subjects={"in": {"retention": "1s", **BRIEF}}), Agent("relay")
    agent, seen = rig.listener("out")

    @relay.on("in")
    async def forward(payload, ctx):
        ctx.publish("out", payload)

    async with bus.running(relay, agent):
        await bus.publish("in", 1, key="k")
        await eventually(lambda: seen)
        await rig.outlast(1)
        await bus.publish("in", 2, key="k")
        await eventually(lambda: seen == [1, 2])


async def test_publish_many_keeps_order_and_reports_each(lite):
    bus = await lite.bus()
    agent, seen = lite.listener("n")
    receipts = await bus.publish_many("n", [*range(700), 3], key=lambda n: n)
    await bus.serve(agent, until_idle=True)
    assert [receipt.duplicate for receipt in receipts] == [False] * 700 + [True]
    # Handlers without `serial` may start out of order after a stall, so read the order of arrival.
    arrived = await lite.rows(bus, "SELECT preview FROM fiamme.inbox ORDER BY seq")
    assert [int(body) for (body,) in arrived] == sorted(seen) == list(range(700))


@pytest.mark.parametrize(
    ("subject", "payload", "options", "complaint"),
    [
        ("a b", 1, {}, "space"),
        ("a.*", 1, {}, "wildcard"),
        ("a..b", 1, {}, "empty token"),
        ("a" * 5000, 1, {}, "limit"),
        ("a", {"x": float("nan")}, {}, "(?i)nan"),
        ("a", b"x" * (2**20 - 10), {}, "with its headers"),
        ("a", 1, {"key": ""}, "key"),
        ("a", 1, {"period": "month"}, "hour"),
        ("a", 1, {"intent": "x" * 5000}, "limit of 4,096"),
        ("a", 1, {"key": "k", "dedup": False}, "contradicts"),
    ],
    ids=lambda value: str(value)[:12],
)
async def test_bad_input_is_refused_and_the_bus_goes_on(lite, subject, payload, options, complaint):
    bus = await lite.bus()
    with pytest.raises(FiammeError, match=complaint):
        await bus.publish(subject, payload, **options)
    assert not (await bus.publish("a", "fine")).duplicate


async def test_a_bus_that_only_publishes_opens_no_ledger(lite, tmp_path):
    await (await lite.bus()).publish("a", 1)
    assert list(tmp_path.iterdir()) == []
