"""The list, the trace and `bus.session` agree on a session's state, and it is the true one."""

import asyncio
from functools import partial

import pytest

from fiamme import Agent, Reject, Retry
from fiamme.bus.reports.backlog import backlogs
from fiamme.bus.reports.search import search
from fiamme.bus.reports.session import session_report
from fiamme.bus.reports.state import session_states
from fiamme.bus.reports.subscribers import subscribers
from fiamme.bus.store.decisions import Target
from fiamme.bus.store.resolution import resolve
from fiamme.cli.render.session import describe_session
from fiamme.client import core_of
from tests.agents.conftest import Rig
from tests.support import eventually


async def told(bus, session):
    """The one state that every report gives, and the text of the trace."""
    core = core_of(bus)
    ledger = (await core.admin(caught_up=True)).ledger
    known = await subscribers(core.broker, ledger.id)
    report = await ledger.read(lambda tx: session_report(tx, session, core.project.settings, known))
    [listed] = (await ledger.read(lambda tx: search(tx, session, None, known))).sessions
    assert (listed.state, listed.waiting_for) == (report.state, report.waiting_for)
    assert (await bus.session(session)).state == report.state
    return report.state, "\n".join(map(str, describe_session(report)))


async def handled(bus, agents, payload=None, **options):
    session = (await bus.publish("order", payload, **options)).session
    await bus.serve(*agents, until_idle=True)
    return session


def clerk(handler, **options):
    agent = Agent("clerk")
    agent.on("order", **options)(handler)
    return agent


async def pass_on(_, ctx):
    ctx.publish("pack")


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_message_for_a_stopped_agent_keeps_its_session_waiting(rig, tmp_path, elsewhere):
    bus = await rig.bus()
    theirs = await rig.bus(ledger=tmp_path / "other.db") if elsewhere else bus
    packer, _ = rig.listener("pack", "packer")
    await theirs.serve(packer, until_idle=True)
    session = await handled(bus, [clerk(pass_on)])
    state, text = await told(bus, session)
    assert state == "waiting"
    assert "Waits for  1 message on pack in the broker for packer" in text
    assert "sent, and waits in the broker for packer" in text

    await theirs.serve(packer, until_idle=True)
    assert (await told(await rig.bus(), session))[0] == "done"


async def test_a_caller_says_which_stopped_agent_it_waits_for(rig):
    async def ask(_, ctx):
        await ctx.gather("pack", "pack", [1, 2])
        answered.set()
        await go.wait()

    async def text():
        return (await told(bus, session))[1]

    async def names_the_packer():
        found = await ledger.read(lambda tx: session_states(tx, [session], known))
        return [each.agent for state in found.values() for each in state.waiting_for] == ["packer"]

    bus, answered, go = await rig.bus(), asyncio.Event(), asyncio.Event()
    packer, _ = rig.listener("pack", "packer")
    await bus.serve(packer, until_idle=True)
    async with bus.running(clerk(ask)):
        try:
            ledger = (await core_of(bus).admin()).ledger
            known = await subscribers(core_of(bus).broker, ledger.id)
            session = (await bus.publish("order")).session
            await eventually(names_the_packer)
            assert "Waits for  2 messages on pack in the broker for packer" in await text()
            assert (await text()).count("sent, and waits in the broker for packer") == 2
            async with bus.running(packer):
                await answered.wait()
            assert "packer  pack  done" in await text() and "broker" not in await text()
        finally:
            go.set()


async def test_one_recipient_does_not_stand_for_all(lite):
    bus = await lite.bus()
    (packer, _), (auditor, _) = lite.listener("pack", "packer"), lite.listener("pack", "auditor")
    await bus.serve(auditor, until_idle=True)
    state, text = await told(bus, await handled(bus, [clerk(pass_on), packer]))
    assert (state, "in the broker for auditor" in text) == ("waiting", True)


async def test_nothing_waits_for_a_later_agent_or_a_duplicate(lite):
    async def notify(_, ctx):
        ctx.publish("pack", key="once")
        ctx.publish("news")

    bus = await lite.bus()
    agents = [clerk(notify), lite.listener("pack", "packer")[0]]
    sessions = [await handled(bus, agents, n) for n in range(2)]
    await bus.serve(lite.listener("news", start="new")[0], until_idle=True)
    assert [(await told(bus, session))[0] for session in sessions] == ["done", "done"]


async def test_a_delay_and_a_retry_say_until_when(rig):
    async def later(retry, ctx):
        if retry:
            raise Retry("1h")
        ctx.publish("pack", delay="1h")

    bus = await rig.bus()
    for retry, words in ((0, "pack delayed until"), (1, "order to be tried again by clerk until")):
        state, text = await told(bus, await handled(bus, [clerk(later)], retry))
        assert (state, words in text) == ("waiting", True)
    state, text = await told(bus, await handled(bus, [clerk(later)], 2, delay="1h"))
    assert (state, "order delayed until" in text) == ("waiting", True)


async def test_a_cancelled_message_leaves_its_session_cancelled(rig):
    packer = Agent("packer")

    @packer.on("pack")
    async def pack(_):
        raise Reject("no box")

    bus = await rig.bus()
    session = await handled(bus, [clerk(pass_on), packer], key=1)
    assert (await told(bus, session))[0] == "held"
    await bus.cancel((await bus.incidents())[0].id)
    assert (await told(bus, session))[0] == "cancelled"


async def test_a_cancel_says_whether_anything_was_left(rig):
    async def later(delay, ctx):
        ctx.publish("pack", delay=delay and "1h")

    bus = await rig.bus()
    admin, finished = await core_of(bus).admin(), []
    for delay in (0, 1):
        target = Target("session", await handled(bus, [clerk(later)], delay))
        resolution = await admin.decide(partial(resolve, target=target, action="cancelled"))
        finished.append(resolution.had_finished)
    assert finished == [True, False]


async def test_a_tick_that_overlapped_is_skipped_and_not_done(fiamme_harness):
    nightly = Agent("nightly")

    @nightly.every("0 3 * * *", overlap="skip")
    async def run(_):
        raise Retry("1h")

    async with fiamme_harness(nightly) as harness:
        for _ in range(2):
            await harness.tick(nightly)
            await harness.settle(advance=0)
        [(session,)] = await Rig.rows(harness.bus, "SELECT session FROM fiamme.inbox")
        assert (await told(harness.bus, session))[0] == "skipped"


async def test_limits_are_those_that_held_it_and_a_resume_keeps_the_total(rig):
    packer = Agent("packer")

    @packer.on("pack")
    async def pack(_, ctx):
        await ctx.step("dear", lambda: ctx.spend(cost=8))
        await ctx.step("cheap", lambda: ctx.spend(cost=0.00003))

    bus = await rig.bus(agents={"packer": {"max_cost": 5}})
    session = await handled(bus, [clerk(pass_on), packer])
    state, text = await told(bus, session)
    assert (state, "cost 8 of 5" in text) == ("held", True)

    await bus.resume(session)
    await bus.serve(packer, until_idle=True)
    _, text = await told(bus, session)
    assert "1 hop, cost 8\nSince resume  1 handling, cost 0.00003 of 5\n" in text
    assert (await bus.session(session)).cost == pytest.approx(8.00003)


async def test_an_effect_that_its_key_skipped_is_in_the_trace_once(rig):
    async def refund(_, ctx):
        await ctx.effect("refund", lambda: "paid", key="A")
        if ctx.attempt == 1:
            raise OSError

    bus = await rig.bus()
    texts = [(await told(bus, await handled(bus, [clerk(refund)], n)))[1] for n in range(2)]
    assert [text.count("effect refund (key A): skipped") for text in texts] == [0, 1]
    assert "times)" not in texts[1]


@pytest.mark.parametrize(
    ("happened", "said"), [(True, "it happened"), (False, "it did not happen")]
)
async def test_a_settled_doubt_says_which_way(rig, happened, said):
    async def pay(_, ctx):
        await ctx.effect("pay", answers.pop)

    bus, answers = await rig.bus(), []
    session = await handled(bus, [clerk(pay)])
    answers.append("paid")
    await bus.resume(session, happened=happened)
    await bus.serve(clerk(pay), until_idle=True)
    _, text = await told(bus, session)
    assert f"effect pay: a person said {said}" in text
    assert text.endswith(f"(resumed): {said}")
    assert (await bus.incidents(session))[0].evidence["happened"] is happened


async def test_the_backlog_counts_what_is_behind_a_serial_key_and_not_what_is_postponed(rig):
    async def slow(n):
        if n == 0:
            raise Retry("1h")
        await go.wait()

    async def counted():
        [found] = await backlogs(core_of(bus).broker, (await core_of(bus).admin()).ledger)
        return (found.waiting, found.in_ledger, found.postponed) == (0, 18, 1)

    bus, go = await rig.bus(), asyncio.Event()
    await bus.publish_many("order", range(20))
    async with bus.running(clerk(slow, serial=lambda n: n % 2)):
        try:
            await eventually(counted, 10)
        finally:
            go.set()
