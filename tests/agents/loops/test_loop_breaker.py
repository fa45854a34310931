"""The loop-breaker on the real bus, in one process: limits, incidents, and what follows them."""

import pytest

from fiamme import Agent, Reject
from tests.support import eventually

pytestmark = pytest.mark.once_only


def echo(next_payload, name="echo", **publish):
    agent, handled = Agent(name), []

    @agent.on("talk")
    async def answer(payload, ctx):
        handled.append(ctx.stalled)
        ctx.spend(tokens=10, cost=0.25)
        ctx.publish("talk", next_payload(payload), **publish)

    return agent, handled


async def test_a_loop_is_warned_held_explained_resumed_and_cancelled(rig):
    bus = await rig.bus()
    agent, handled = echo(lambda text: text)
    watcher, notices = rig.listener("fiamme.incidents.loop")
    receipt = await bus.publish("talk", "Thank you!")
    await bus.serve(agent, watcher, until_idle=True)
    [incident] = await bus.incidents()
    assert (incident.kind, incident.session, incident.held) == ("loop", receipt.session, 1)
    assert not handled[0] and handled[-1] and len(handled) < 10
    evidence = incident.evidence
    assert evidence["cycle"] == "echo → echo"
    assert evidence["setting"] == "[agents.echo] patience = 0"
    assert evidence["growth"] == [1] * len(handled)
    assert {message["preview"] for message in evidence["repeated"]} == {"Thank you!"}
    assert [notice["id"] for notice in notices] == [incident.id]

    first_run = len(handled)
    await bus.resume(incident.id)
    await bus.resume(incident.id)
    await bus.serve(agent, until_idle=True)
    [second] = await bus.incidents()
    assert second.id != incident.id and first_run + 2 <= len(handled) <= 2 * first_run
    await bus.cancel(second.id)
    assert await rig.outcomes(bus) == {"done": len(handled) + 1, "skipped": 1}


@pytest.mark.parametrize(
    ("limit", "allowed"),
    [
        ({"max_hops": 6}, 6),
        ({"max_messages": 5}, 5),
        ({"max_tokens": 35}, 4),
        ({"max_cost": 0.7}, 3),
    ],
)
async def test_a_limit_stops_the_next_message_and_resume_grants_as_much_again(rig, limit, allowed):
    bus = await rig.bus(loops=limit)
    agent, handled = echo(lambda n: n + 1)
    await bus.publish("talk", 0)
    for runs in (1, 2):
        await bus.serve(agent, until_idle=True)
        [incident] = await bus.incidents()
        assert (incident.kind, len(handled)) == ("budget", allowed * runs)
        assert incident.evidence["setting"].startswith(f"[loops] {next(iter(limit))} = ")
        await bus.resume(incident.session)


async def test_age_is_checked_before_each_step(lite):
    bus, agent, done = await lite.bus(loops={"max_age": "1s"}), Agent("a"), []

    @agent.on("in")
    async def handle(_, ctx):
        await ctx.step("slow", lite.outlast, 1)
        await ctx.step("next", done.append, 1)

    async with bus.running(agent):
        await bus.publish("in")
        [incident] = await eventually(bus.incidents)
        assert "max_age" in incident.reason and not done
        await bus.resume(incident.id)
        await eventually(lambda: done)


@pytest.mark.parametrize(
    ("kind", "name", "table"),
    [("agents", "echo", "[agents.echo]"), ("subjects", "*", '[subjects."*"]')],
)
async def test_limits_by_agent_and_by_subject(lite, kind, name, table):
    bus = await lite.bus(**{kind: {name: {"max_hops": 3}}})
    agent, handled = echo(lambda n: n + 1)
    await bus.publish("talk", 0)
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert (len(handled), incident.evidence["setting"]) == (3, f"{table} max_hops = 6")


async def test_observe_mode_reports_once_and_stops_nothing(rig):
    bus, agent, hops = await rig.bus(loops={"mode": "observe"}), Agent("echo"), []

    @agent.on("talk")
    async def answer(text, ctx):
        hops.append(ctx.hop)
        if ctx.hop < 20:
            ctx.publish("talk", text)

    await bus.publish("talk", "again")
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert (len(hops), incident.kind, incident.state, incident.held) == (21, "loop", "observed", 0)


async def test_progress_says_what_counts(lite):
    bus, agent, pages = await lite.bus(), Agent("pager"), []

    @agent.on("page")
    async def page(moving: bool, ctx):
        pages.append(moving)
        if ctx.hop < 20:
            ctx.publish("page", moving, progress=f"cursor {ctx.hop * moving}")

    await bus.publish_many("page", [True, False])
    await bus.serve(agent, until_idle=True)
    assert pages.count(True) == 21 and pages.count(False) < 10


async def test_ticking_off_the_plan_is_progress(lite):
    bus, agent, left = await lite.bus(), Agent("planner"), []

    @agent.on("next")
    async def step(_, ctx):
        if not ctx.hop:
            ctx.plan.add(*(f"item {n}" for n in range(15)))
        ctx.plan.tick(ctx.plan.open[0])
        left.append(len(ctx.plan.open))
        if ctx.plan.open:
            ctx.publish("next", "go on")

    await bus.publish("next")
    await bus.serve(agent, until_idle=True)
    assert left == list(range(14, -1, -1))


async def test_a_loop_through_an_outside_system_with_a_token(lite):
    bus, agent, handled = await lite.bus(), Agent("mailer"), []

    @agent.on("mail")
    async def auto_reply(text, ctx):
        handled.append(ctx.hop)
        await bus.publish("mail", text, cause=ctx.token)

    await bus.publish("mail", "I am out of the office.")
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert incident.evidence["cycle"] == "mailer → mailer" and len(handled) < 10


async def test_hold_above_stops_a_loop_that_returns_nothing(rig):
    bus = await rig.bus(subjects={"mail": {"hold_above": "20/min"}})
    agent, handled = Agent("mailer"), []

    @agent.on("mail")
    async def auto_reply(n, ctx):
        handled.append(n)
        if len(handled) <= 20:
            await bus.publish_many("mail", [2 * n, 2 * n + 1])

    await bus.publish("mail", 1)
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert (len(handled), incident.held) == (20, 21)
    await bus.resume(incident.id)
    await bus.serve(agent, until_idle=True)
    assert sorted(handled) == list(range(1, 42))
    assert incident.evidence["setting"] == '[subjects."mail"] hold_above = "40/min"'

    await bus.publish_many("mail", range(100, 121))
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert (len(handled), incident.held) == (41 + 20, 1)


@pytest.mark.parametrize("outside", [False, True])
async def test_an_incident_notice_cannot_start_a_loop(lite, outside):
    bus, agent, notices = await lite.bus(), Agent("alarmist"), []

    @agent.on("fiamme.incidents.>")
    async def on_incident(notice, ctx):
        notices.append(notice)
        if outside:
            await bus.publish("fail", len(notices))
        else:
            ctx.publish("fail", len(notices))

    @agent.on("fail")
    async def fail(n, ctx):
        raise type(f"Novel{n}", (Reject,), {})

    await bus.publish("fail", 0)
    await bus.serve(agent, until_idle=True)
    assert (len(notices), len(await bus.incidents())) == (1, 2)


async def test_a_hold_and_its_resume_reach_every_ledger(rig, tmp_path):
    one, two = await rig.bus(loops={"max_hops": 2}), await rig.bus(ledger=tmp_path / "two.db")
    counter = Agent("counter")
    bystander, seen = rig.listener("count")

    @counter.on("count")
    async def count(n, ctx):
        if n < 3:
            ctx.publish("count", n + 1)

    await one.publish("count", 0)
    await one.serve(counter, until_idle=True)
    await two.serve(bystander, until_idle=True)
    [here], [there] = await one.incidents(), await two.incidents()
    assert (there.id, there.held, seen) == (here.id, 3, [])
    await two.resume(there.id)
    await one.serve(counter, until_idle=True)
    await two.serve(bystander, until_idle=True)
    assert sorted(seen) == [0, 1, 2, 3]
    assert await one.incidents() == await two.incidents() == []
