"""Asking for an answer, from outside and from a handler."""

import asyncio

import msgspec
import pytest

from fiamme import Agent, NoAnswer, Reject, TaskFailed
from tests.support import eventually


class Square(msgspec.Struct):
    value: int


def squarer(calls, name="squarer"):
    agent = Agent(name)

    @agent.on("square")
    async def square(n: int, ctx):
        calls.append(n)
        if n < 0:
            raise Reject("negative")
        return Square(n * n)

    return agent


async def test_a_request_deduplicates_only_by_key(rig):
    bus, calls = await rig.bus(), []
    async with bus.running(squarer(calls)):
        assert [await bus.request("square", 3, returns=Square) for _ in range(2)] == [Square(9)] * 2
        racing = [bus.request("square", n, key="k") for n in (4, 4, 4)]
        assert await asyncio.gather(*racing) == [{"value": 16}] * 3
    assert await bus.request("square", 5, key="k") == {"value": 16}  # with no agent running
    assert calls == [3, 3, 4]


@pytest.mark.parametrize("handled_first", [True, False])
async def test_a_request_gets_the_answer_to_a_plain_publish_with_its_key(rig, handled_first):
    bus, calls = await rig.bus(), []
    agent = squarer(calls)
    await bus.publish("square", 4, key="k")
    if handled_first:
        await bus.serve(agent, until_idle=True)
    request = asyncio.create_task(bus.request("square", 4, key="k", returns=Square))
    while not await rig.duplicates(bus):
        pass
    async with bus.running(agent):
        assert await request == Square(16)
    assert calls == [4]


async def test_a_failed_task_gives_its_reason_and_not_a_timeout(rig):
    bus = await rig.bus()
    async with bus.running(squarer([])):
        for _ in range(2):
            with pytest.raises(TaskFailed, match="negative") as failed:
                await bus.request("square", -1, key="k")
        with pytest.raises(TaskFailed) as invalid:
            await bus.request("square", "four")
    assert (failed.value.kind, invalid.value.kind) == ("failed", "invalid")
    assert {failed.value.incident, invalid.value.incident} == {i.id for i in await bus.incidents()}


async def test_nobody_answering_is_a_timeout_that_says_the_task_is_kept(lite):
    with pytest.raises(NoAnswer, match="stored"):
        await (await lite.bus()).request("square", 2, timeout="50ms")


async def test_gather_gives_typed_results_in_order_and_repeats_none(rig):
    bus, boss, calls, results = await rig.bus(), Agent("boss"), [], []

    @boss.on("job")
    async def job(_, ctx):
        numbers = [3, -1, 2, 3, ctx.attempt * 10]
        results.append(
            await ctx.gather("all", "square", numbers, returns=Square, return_exceptions=True)
        )
        assert ctx.attempt == 2

    await bus.publish("job")
    await bus.serve(boss, squarer(calls), until_idle=True)
    assert sorted(calls) == [-1, 2, 3, 3, 10, 20]
    for attempt, (a, failure, *rest) in enumerate(results, 1):
        assert [a, *rest] == [Square(9), Square(4), Square(9), Square(100 * attempt**2)]
        assert isinstance(failure, TaskFailed) and "negative" in str(failure)


async def test_a_sub_task_has_a_fresh_context_and_ends_only_itself(rig):
    bus, agent, seen = await rig.bus(), Agent("a"), []

    @agent.on("job")
    async def job(_, ctx):
        ctx.plan.add("secret")
        seen.append(await ctx.call("sub", "sub", goal="find a title"))
        ctx.publish("after")

    @agent.on("sub")
    async def sub(_, ctx):
        ctx.end_session("found")
        return [ctx.goal, ctx.intent, len(ctx.plan)]

    @agent.on("after")
    async def after(_, ctx):
        seen.append([ctx.goal, ctx.plan.open])

    await bus.publish("job", intent="write")
    await bus.serve(agent, until_idle=True)
    assert seen == [["find a title", "write", 0], [None, ["secret"]]]


async def test_waiting_takes_no_slot_and_no_timeout(lite):
    bus, a, b = await lite.bus(), Agent("a"), Agent("b")

    @a.on("a", concurrency=1, timeout="300ms", attempts=1)
    async def count(n: int, ctx):
        return 1 + await ctx.call("down", "b", n - 1) if n else 0

    @b.on("b", concurrency=1)
    async def bounce(n: int, ctx):
        if not n:
            await lite.outlast(0.3)
        return await ctx.call("back", "a", n)

    async with bus.running(a, b):
        assert await bus.request("a", 15) == 15


async def test_re_entering_a_held_serial_key_raises(rig):
    bus, agent = await rig.bus(), Agent("a")

    @agent.on("room", serial=lambda said: said[0])
    async def room(said: str, ctx):
        if said == "a first":
            assert await ctx.call("other", "room", "b other") == "b other"
            with pytest.raises(TaskFailed, match="serial key"):
                await ctx.call("same", "room", "a again")
        return said

    async with bus.running(agent):
        assert await bus.request("room", "a first") == "a first"


async def test_endless_recursion_is_held_with_its_callers_and_can_be_cancelled(rig):
    bus, agent = await rig.bus(), Agent("a")

    @agent.on("again")
    async def again(text, ctx):
        await ctx.call("again", "again", text)

    await bus.publish("again", "once more")
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert incident.kind == "loop" and 2 <= incident.held <= 10
    await bus.cancel(incident.id)
    assert await rig.outcomes(bus) == {"skipped": incident.held}


async def test_a_caller_goes_on_when_its_held_session_is_resumed(rig):
    bus, agent, calls, results = await rig.bus(loops={"max_tokens": 10}), Agent("boss"), [], []

    @agent.on("job")
    async def job(_, ctx):
        await ctx.step("think", lambda: ctx.spend(tokens=11))
        results.append(await ctx.call("sub", "square", 3))

    worker = squarer(calls)
    await bus.publish("job")
    await bus.serve(agent, worker, until_idle=True)
    [incident] = await bus.incidents()
    assert (incident.kind, calls) == ("budget", [])
    await bus.resume(incident.id)
    await bus.serve(agent, worker, until_idle=True)
    assert (calls, results) == ([3], [{"value": 9}])


async def test_a_recursion_that_multiplies_is_stopped(lite):
    bus, agent, started = await lite.bus(loops={"max_reentries": 30}), Agent("a"), set()

    @agent.on("split")
    async def split(n: int, ctx):
        started.add(n)
        await ctx.gather("halves", "split", [2 * n, 2 * n + 1])

    await bus.publish("split", 1)
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert incident.evidence["rule"] == "max_reentries" and len(started) < 80


async def test_a_call_from_a_spared_message_fails_instead_of_waiting(lite):
    bus, ender, late, errors = await lite.bus(), Agent("ender"), Agent("late"), []

    @ender.on("job")
    async def end(_, ctx):
        ctx.end_session()

    @late.on("job")
    async def job(_, ctx):
        errors.extend(await ctx.gather("sub", "square", [2], return_exceptions=True))

    await bus.publish("job")
    await bus.serve(ender, until_idle=True)
    await bus.serve(late, squarer([]), until_idle=True)
    assert [error.kind for error in errors] == ["skipped"]


async def test_an_uncaught_failure_holds_the_caller_at_once(lite):
    bus, boss, attempts = await lite.bus(), Agent("boss"), []

    @boss.on("job")
    async def job(_, ctx):
        attempts.append(ctx.attempt)
        await ctx.call("sub", "square", -1)

    async with bus.running(boss, squarer([])):
        with pytest.raises(TaskFailed, match="negative"):
            await bus.request("job")
    assert attempts == [1]


async def test_a_call_that_nobody_hears_is_logged(lite, caplog):
    bus, boss = await lite.bus(), Agent("boss")

    @boss.on("job")
    async def job(_, ctx):
        await ctx.call("sub", "sqaure", 2)

    async with bus.running(boss):
        await bus.publish("job")
        await eventually(lambda: "no agent subscribes to sqaure" in caplog.text)


async def test_a_suspect_is_on_trial_only_while_it_runs(lite):
    bus, boss, on_trial = await lite.bus(), Agent("boss"), []
    flag = "SELECT on_trial FROM fiamme.work WHERE subject = 'job'"

    @boss.on("job")
    async def job(_, ctx):
        if ctx.attempt == 1:
            await lite.execute(bus, "UPDATE fiamme.work SET crashes = 4")
            raise ConnectionError
        on_trial.extend(await lite.rows(bus, flag))
        await ctx.call("sub", "sub")
        on_trial.extend(await lite.rows(bus, flag))

    @boss.on("sub")
    async def sub(_, ctx):
        on_trial.extend(await lite.rows(bus, flag))

    await bus.publish("job")
    await bus.serve(boss, until_idle=True)
    assert on_trial == [(1,), (0,), (1,)]
