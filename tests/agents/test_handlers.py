"""Handlers: decoding, their own tables, failing, and being stopped."""

import asyncio
import dataclasses
import sys
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from http import HTTPMethod

import anyio
import msgspec
import pydantic
import pytest

from fiamme import Agent, Bus, FiammeError, Reject, Retry
from tests.support import eventually

pytestmark = pytest.mark.once_only

NOTES = "CREATE TABLE notes (n integer PRIMARY KEY, text text);"


class AsStruct(msgspec.Struct):
    title: str


@dataclasses.dataclass
class AsDataclass:
    title: str


class AsModel(pydantic.BaseModel):
    title: str


async def test_the_annotation_decodes_the_payload_for_each_agent(lite):
    bus, seen, agents = await lite.bus(), {}, []
    for kind in (AsStruct, AsDataclass, AsModel, dict, str, bytes):
        agents.append(Agent(kind.__name__))

        @agents[-1].on("doc")
        async def handle(payload: kind, ctx):
            seen[type(payload)] = payload

    await bus.publish("doc", AsModel(title="x"))
    await bus.serve(*agents, until_idle=True)
    text = '{"title":"x"}'
    expected = [
        AsStruct("x"),
        AsDataclass("x"),
        AsModel(title="x"),
        {"title": "x"},
        text,
        text.encode(),
    ]
    assert seen == {type(value): value for value in expected}


async def test_lifespan_and_middleware_wrap_the_handler(lite):
    calls = []

    @asynccontextmanager
    async def lifespan():
        calls.append("open")
        yield "client"
        calls.append("close")

    async def outer(message, ctx, call_next):
        calls.append((message.subject, message.payload, message.headers["ce-id"] == ctx.id))
        return await call_next() + 1

    async def inner(message, ctx, call_next):
        return await call_next(msgspec.structs.replace(message, payload=message.payload * 10), ctx)

    bus, agent = await lite.bus(), Agent("a", lifespan=lifespan, middleware=[outer, inner])

    @agent.on("n")
    async def handle(n: int, ctx):
        calls.append(ctx.state)
        return n

    async with bus.running(agent):
        assert await bus.request("n", 2) == 21
    assert calls == ["open", ("n", 2, True), "client", "close"]


async def test_what_a_failed_attempt_staged_never_appears(rig):
    bus, agent = await rig.bus(), Agent("a", schema=NOTES)
    listener, seen = rig.listener("out")

    @agent.on("in")
    async def handle(_, ctx):
        text = "it's 100% :n; --"
        ctx.db.stage(
            "INSERT INTO notes VALUES (:n, ':x %s' || :text)", {"n": ctx.attempt, "text": text}
        )
        ctx.publish("out", ctx.attempt)
        if ctx.attempt < 3:
            raise RuntimeError("not yet")

    await bus.publish("in")
    await bus.serve(agent, listener, until_idle=True)
    await bus.serve(agent, until_idle=True)  # a schema without IF NOT EXISTS starts again
    assert await rig.rows(bus, "SELECT * FROM notes") == [(3, ":x %sit's 100% :n; --")]
    assert seen == [3]


async def test_one_bad_statement_does_not_fail_its_group(rig):
    bus, agent = await rig.bus(), Agent("a", schema=NOTES)

    @agent.on("n", attempts=1)
    async def handle(n: int, ctx):
        ctx.db.stage("INSERT INTO notes (n) VALUES (:n)", {"n": 0 if n % 10 == 5 else n})

    await bus.publish_many("n", range(40))
    await bus.serve(agent, until_idle=True)
    assert await rig.rows(bus, "SELECT count(*) FROM notes") == [(36,)]
    [incident] = await bus.incidents()
    assert incident.held == 4 and "INSERT INTO notes" in incident.reason


async def test_expect_rows_makes_read_modify_write_safe(rig):
    schema = "CREATE TABLE totals (n integer); INSERT INTO totals VALUES (0);"
    bus, agent = await rig.bus(), Agent("a", schema=schema)

    @agent.on("add", attempts=100)
    async def add(_, ctx):
        [row] = await ctx.db.fetch("SELECT n FROM totals")
        ctx.db.stage("UPDATE totals SET n = :n + 1 WHERE n = :n", row, expect_rows=1)

    await bus.publish_many("add", range(12))
    await bus.serve(agent, until_idle=True)
    assert await rig.rows(bus, "SELECT n FROM totals") == [(12,)]


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda ctx: ctx.db.fetch("INSERT INTO notes (n) VALUES (1)"), "only reads"),
        (lambda ctx: ctx.db.stage("/* x */ commit"), "COMMIT cannot"),
        (lambda ctx: ctx.db.stage("DELETE FROM notes; COMMIT"), "several statements"),
        (lambda ctx: ctx.db.stage("DELETE FROM notes WHERE n = :n"), "add 'n'"),
        (lambda ctx: ctx.db.fetch("SELECT 1 WHERE 1 IN (:n)", {"n": [1]}), "several values"),
        (lambda ctx: ctx.publish("out", b"x" * 2**20), "over the broker's limit"),
        (lambda ctx: ctx.step("s", lambda: ctx.publish("out")), "lost when that is replayed"),
    ],
)
async def test_a_misuse_is_an_incident_at_once(rig, misuse, complaint):
    bus, agent, attempts = await rig.bus(), Agent("a", schema=NOTES), []

    @agent.on("in")
    async def handle(_, ctx):
        attempts.append(ctx.attempt)
        await misuse(ctx)

    await bus.publish("in")
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert complaint in incident.reason and attempts == [1]
    assert await rig.rows(bus, "SELECT count(*) FROM fiamme.outbox") == [(0,)]


async def test_a_storm_of_failures_is_one_incident_that_resumes_once(rig):
    bus, broken, attempts = await rig.bus(), Agent("a"), []

    @broken.on("jobs.run", attempts=3)
    async def before_the_fix(n, ctx):
        attempts.append(ctx.attempt)
        raise KeyError(n)

    await bus.publish_many("jobs.run", range(30))
    await bus.serve(broken, until_idle=True)
    [incident] = await bus.incidents()
    assert (incident.kind, incident.held) == ("failed", 30)
    assert "raise KeyError(n)" in incident.evidence["traceback"]
    assert sorted(attempts) == [1] * 30 + [2] * 30 + [3] * 30

    fixed, seen = rig.listener("jobs.*", "a")
    for _ in range(2):
        await bus.resume(incident.id[:8])
        await bus.serve(fixed, until_idle=True)
    assert sorted(seen) == list(range(30))
    assert await bus.incidents() == []


async def test_an_invalid_payload_is_held_at_once_and_can_be_cancelled(rig):
    bus, agent = await rig.bus(), Agent("a")

    @agent.on("doc")
    async def handle(doc: AsStruct, ctx): ...

    await bus.publish_many("doc", [{"title": 7}, {"title": "fine"}])
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert incident.kind == "invalid" and "$.title" in incident.reason
    assert incident.messages[0].preview == '{"title":7}'
    await bus.cancel(incident.id)
    await bus.cancel(incident.id)
    await bus.resume(incident.id)
    assert await rig.outcomes(bus) == {"done": 1, "skipped": 1}
    assert [settled.state for settled in await bus.incidents(include_settled=True)] == ["cancelled"]


async def test_retry_costs_no_attempt(lite):
    bus, agent, attempts = await lite.bus(), Agent("a"), []

    @agent.on("in", attempts=1)
    async def handle(_, ctx):
        attempts.append(ctx.attempt)
        if len(attempts) < 4:
            raise Retry(after="10ms")

    await bus.publish("in")
    await bus.serve(agent, until_idle=True)
    assert attempts == [1] * 4 and await lite.outcomes(bus) == {"done": 1}


async def swallow_the_timeout():
    with pytest.raises(asyncio.CancelledError):
        await asyncio.Event().wait()


async def throw(error):
    raise error


@pytest.mark.parametrize(
    ("act", "reason", "starts"),
    [
        (lambda: throw(Reject("off topic")), "Reject: off topic", 1),
        (lambda: asyncio.Event().wait(), "timeout of 50ms", 2),
        (swallow_the_timeout, "timeout of 50ms", 2),
        (lambda: None, "are not awaited", 2),
        (lambda: sys.exit(3), "SystemExit", 2),
        (lambda: throw(asyncio.CancelledError()), "CancelledError", 2),
        (lambda: throw(ValueError("nul \x00 \x1b[2J \ud800")), r"nul \x00 \x1b[2J \ud800", 2),
    ],
)
async def test_every_way_to_fail_ends_in_an_incident(rig, act, reason, starts):
    bus, agent, attempts = await rig.bus(), Agent("a"), []

    @agent.on("in", attempts=2, timeout="50ms")
    async def handle(_, ctx):
        attempts.append(ctx.attempt)
        await act()

    await bus.publish("in")
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert reason in incident.reason and len(attempts) == starts


async def test_a_delay_waits_in_the_ledger(rig):
    bus, agent, clock, times = await rig.bus(), Agent("a"), asyncio.get_running_loop().time, {}

    @agent.on("*")
    async def handle(_, ctx):
        times[ctx.subject] = clock()
        if ctx.subject == "now":
            ctx.publish("soon", delay="300ms")
            ctx.publish("tomorrow", delay="1d")

    await bus.publish("now")
    await bus.serve(agent, until_idle=True)
    assert times.keys() == {"now", "soon"} and times["soon"] - times["now"] >= 0.3
    assert await rig.rows(bus, "SELECT subject FROM fiamme.outbox") == [("tomorrow",)]


async def test_a_task_left_behind_cannot_publish(lite):
    bus, agent, contexts = await lite.bus(), Agent("a"), []

    @agent.on("in")
    async def handle(_, ctx):
        contexts.append(ctx)

    await bus.publish("in")
    await bus.serve(agent, until_idle=True)
    with pytest.raises(FiammeError, match="after its handler had ended"):
        contexts[0].publish("out")


async def test_concurrency_is_a_bound_and_slow_work_is_left_to_replicas(rig):
    release, running = asyncio.Event(), {"one": 0, "two": 0}

    def replica(name):
        agent = Agent("slow")

        @agent.on("in", concurrency=3)
        async def handle(_, ctx):
            running[name] += 1
            await release.wait()

        return agent

    first, second = await rig.bus(), await rig.bus()
    await first.publish_many("in", range(20))
    async with first.running(replica("one")), second.running(replica("two")):
        await eventually(lambda: running == {"one": 3, "two": 3})
        assert await rig.rows(first, "SELECT count(*) FROM fiamme.work") == [(6,)]
        release.set()
        await eventually(lambda: sum(running.values()) == 20)
    assert await rig.outcomes(first) == {"done": 20}


@pytest.mark.parametrize("how", ["asyncio", "anyio"])
async def test_a_cancelled_handler_is_neither_success_nor_failure(lite, how):
    agent, started, attempts = Agent("a"), asyncio.Event(), []
    config = {"namespace": lite.namespace, "worker": {"grace": "50ms"}}

    @agent.on("in", attempts=1)
    async def handle(_, ctx):
        attempts.append(ctx.attempt)
        if not started.is_set():
            started.set()
            await swallow_the_timeout()

    async def serve(**options):
        async with Bus(lite.url, ledger=lite.ledger, config=config) as bus:
            await bus.publish("in")
            await bus.serve(agent, **options)

    before = asyncio.all_tasks()
    if how == "asyncio":
        task = asyncio.create_task(serve())
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
    else:
        async with anyio.create_task_group() as group:
            group.start_soon(serve)
            await started.wait()
            group.cancel_scope.cancel()
    await serve(until_idle=True)
    assert attempts == [1, 1]
    await eventually(lambda: asyncio.all_tasks() <= before)


async def test_serial_keys_keep_order_across_retries_while_other_keys_go_on(rig):
    bus, agent, log, busy = await rig.bus(), Agent("chat"), {"a": [], "b": [], "c": []}, set()
    mended = False

    @agent.on("say", serial=lambda said: said["room"], attempts=2)
    async def say(said: dict, ctx):
        room, n = said["room"], said["n"]
        assert room not in busy
        busy.add(room)
        await asyncio.sleep(0)
        busy.remove(room)
        if (n == 2 and ctx.attempt == 1) or (room == "c" and n == 4 and not mended):
            raise RuntimeError
        log[room].append(n)

    await bus.publish_many("say", [{"room": room, "n": n} for n in range(8) for room in log])
    replica = await rig.bus()
    await bus.serve(agent, until_idle=True)
    assert log == {"a": list(range(8)), "b": list(range(8)), "c": [0, 1, 2, 3]}
    mended = True
    await bus.resume((await bus.incidents())[0].id)
    await asyncio.gather(bus.serve(agent, until_idle=True), replica.serve(agent, until_idle=True))
    assert log["c"] == list(range(8))


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: Agent(""), "cannot name an agent"),
        (lambda: Agent("a").on("a.>.b"), "put '>' last"),
        (lambda: Agent("a").on("a", concurrency=0), "1 or more"),
        (lambda: Agent("a").on("a", timeout="soon"), "timeout"),
        (lambda: Agent("a").on("a")(lambda payload, ctx: None), "async def"),
        (lambda: Agent("a").every("61 * * * *"), "61"),
    ],
)
def test_a_mistake_shows_at_the_decorator(mistake, complaint):
    with pytest.raises(FiammeError, match=complaint):
        mistake()


async def test_an_empty_body_goes_everywhere_that_another_does(rig):
    bus, agent = await rig.bus(), Agent("a")

    @agent.on("*")
    async def handle(body: bytes, ctx):
        if ctx.subject == "reject":
            raise Reject
        ctx.publish("reject", body, delay="1ms")
        return body

    async with bus.running(agent):
        assert await bus.request("echo", b"", key="k", returns=bytes) == b""
        [incident] = await eventually(bus.incidents)
    await bus.cancel(incident.id)
    assert await rig.outcomes(bus) == {"done": 1, "skipped": 1}


async def test_parameters_mean_the_same_on_both_ledgers(rig):
    schema = "CREATE TABLE sessions (name text, price numeric, at timestamp, doc text);"
    bus, agent, found = await rig.bus(), Agent("a", schema=schema), []
    among = "= ANY(:names)" if "://" in rig.ledger else "IN (SELECT value FROM json_each(:names))"
    yesterday = datetime.now(UTC).replace(tzinfo=None) - timedelta(days=1)
    row = {
        "name": HTTPMethod.GET,
        "price": Decimal("1.10"),
        "at": yesterday,
        "doc": AsDataclass("x"),
    }

    @agent.on("*", attempts=1)
    async def handle(_, ctx):
        if not ctx.hop:
            ctx.db.stage("INSERT INTO sessions VALUES (:name, :price, :at, :doc)", row)
            return ctx.publish("read")
        where = f"name {among} AND price * 2 > :least AND at < CURRENT_TIMESTAMP"
        params = {"names": ("GET", "PUT"), "least": Decimal("2.1")}
        found.extend(await ctx.db.fetch(f"SELECT doc FROM sessions WHERE {where}", params))

    await bus.publish("write")
    await bus.serve(agent, until_idle=True)
    assert found == [{"doc": '{"title":"x"}'}]
