"""The reports behind the commands, on both ledgers, and how they are drawn."""

import asyncio
import contextlib
import time

import msgspec
import pytest

from fiamme import Agent, Bus
from fiamme.bus.reports.outputs import outputs
from fiamme.bus.reports.status import status_report
from fiamme.cli.render.session import describe_session
from fiamme.client import core_of
from tests.support import eventually

from .conftest import report_on
from .newsroom import echo, publisher, writer


@pytest.fixture
async def bus(project, ledger):
    with project.open("a") as file:
        file.write('lease = "1s"\n[subjects."keyed"]\ndedup_window = "off"\n')
    async with Bus(ledger=ledger) as bus:
        yield bus


async def status_of(bus):
    admin = await core_of(bus).admin(caught_up=True)
    return await status_report(admin.broker, admin.ledger)


def drawn(report, **options):
    return [str(line) for line in describe_session(report, **options)]


async def test_a_session_tells_all_that_happened(bus):
    for _ in range(3):
        article = {"title": "A", "flaky": True}
        receipt = await bus.publish("articles.draft", article, intent="Write well")
    await bus.serve(writer, publisher, until_idle=True)
    report = await report_on(bus, receipt.session)

    assert [(m.depth, m.sender, m.agent, m.state, m.attempts) for m in report.messages] == [
        (0, "client", "writer", "done", 2),
        (1, "writer", "publisher", "done", 1),
        (2, "publisher", None, "sent", 0),
    ]
    draft, post, _ = report.messages
    assert [event.detail["reason"] for event in draft.events] == [
        "ConnectionError: the model hung up"
    ]
    assert [step.name for step in draft.steps] == ["write"]
    assert [(e.key, e.state, e.result) for e in post.effects] == [
        ("A", "done", {"url": "/posts/1"})
    ]
    assert (report.state, report.intent, report.drift) == ("done", "Write well", None)
    assert (report.duplicates.broker, report.budget.tokens, report.budget.cost) == (2, 7, 0.25)
    text = "\n".join(drawn(report))
    for words in ("writer → publisher", "attempt 1 failed", "not measured", "2 duplicates from"):
        assert words in text

    ledger = (await core_of(bus).admin()).ledger
    for filters, count in [
        ({"session": receipt.session[:12], "agent": "publisher", "name": "post", "key": "A"}, 1),
        ({"since": report.started, "until": time.time()}, 1),
        ({"agent": "writer"}, 0),
        ({"until": report.started}, 0),
    ]:
        assert len(await ledger.read(lambda tx, f=filters: outputs(tx, limit=9, **f))) == count


async def test_calls_delays_and_duplicates_between_sessions_have_their_place(bus):
    boss, aide = Agent("boss"), Agent("aide")

    @boss.on("plan")
    async def plan(number: int, ctx):
        await ctx.gather("ask", "sub", [1, 2])
        ctx.publish("keyed", number, key="shared")
        ctx.publish("later", number, delay="1h")

    @aide.on("sub")
    @aide.on("keyed")
    async def assist(number: int, ctx):
        return number

    sessions = []
    for number in (1, 2):
        sessions.append((await bus.publish("plan", number)).session)
        await bus.serve(boss, aide, until_idle=True)
    first, second = [await report_on(bus, session) for session in sessions]

    root, *rest = second.messages
    assert {call.id for call in root.calls} == {m.id for m in rest if m.subject == "sub"}
    assert [(m.subject, m.state, m.duplicate_of) for m in rest[2:]] == [
        ("keyed", "duplicate", first.session),
        ("later", "delayed", None),
    ]
    assert (second.state, first.duplicates.inbox) == ("waiting", 1)
    status = await status_of(bus)
    assert (status.outbox.unsent, status.outbox.delayed, status.duplicates.inbox) == (0, 2, 1)


async def test_a_held_session_shows_its_verdict_and_corrected_intent(bus):
    session = (await bus.publish("chat", "thanks", intent="Be brief")).session
    await bus.serve(echo, until_idle=True)
    report = await report_on(bus, session)
    assert (report.state, report.messages[-1].state) == ("held", "held")
    assert report.verdict.incident == report.messages[-1].incident == report.incidents[0].id
    assert any(event.kind == "stalled" for m in report.messages for event in m.events)
    await bus.publish("chat", "another")
    status = await status_of(bus)
    assert (status.incidents.by_kind, status.problems) == ({"loop": 1}, [])
    assert [(a.state, a.held, a.in_broker) for a in status.agents] == [("stopped", 1, 1)]

    await bus.resume(session, intent="Say goodbye")
    report = await report_on(bus, session)
    assert (report.state, report.corrected_intent) == ("waiting", "Say goodbye")


async def test_a_handler_that_outlives_its_timeout_is_stuck(bus):
    agent, release = Agent("mule"), asyncio.Event()

    @agent.on("jobs", timeout="10ms", attempts=1)
    async def refuse(job, ctx):
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await release.wait()

    async def problems():
        return (await status_of(bus)).problems

    async with bus.running(agent):
        assert [agent.state for agent in (await status_of(bus)).agents] == ["live"]
        await bus.publish("jobs")
        try:
            [problem] = await eventually(problems)
        finally:
            release.set()
    assert problem.startswith("mule is stuck")


@pytest.mark.once_only
async def test_a_deep_and_wide_session_stays_flat_and_readable(project):
    pager = Agent("pager")

    @pager.on("page")
    async def turn(page: int, ctx):
        ctx.publish("progress", page)
        if page < 499:
            ctx.publish("page", page + 1)
        else:
            for item in range(4000):
                ctx.publish("item", item)

    async with Bus() as bus:
        session = (await bus.publish("page", 0)).session
        await bus.serve(pager, until_idle=True)
        report = await report_on(bus, session)
    assert (len(report.messages), max(m.depth for m in report.messages)) == (5000, 500)
    assert len(msgspec.json.decode(msgspec.json.encode(report))["messages"]) == 5000
    lines = drawn(report)
    assert max(map(len, lines)) < 100
    assert "and 3,981 more" in lines[-1]
    assert len(drawn(report, fold=False)) == len(lines) + 3980
