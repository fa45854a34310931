"""Work that is paid for once, and acts that happen once."""

import asyncio
import contextlib
import threading

import msgspec
import pytest

from fiamme import Agent, FiammeError, Retry
from tests.support import eventually

pytestmark = pytest.mark.once_only


class Draft(msgspec.Struct):
    text: str


async def run(rig, handler, *payloads, **options):
    bus, agent = await rig.bus(), Agent("a")
    agent.on("in", **options)(handler)
    await bus.publish_many("in", payloads or [None])
    await bus.serve(agent, until_idle=True)
    return bus, agent


async def test_a_step_runs_once_and_comes_back_typed(rig):
    paid, results = [], []

    def write(title) -> Draft:
        paid.append(threading.current_thread() is threading.main_thread())
        return Draft(title)

    async def count():
        paid.append("count")
        return (1, 2)

    async def handle(_, ctx):
        draft = await ctx.step("write", write, "x")
        results.append((draft, await ctx.step("count", lambda: count(), returns=tuple[int, int])))
        assert ctx.attempt == 3

    await run(rig, handle)
    assert paid == [False, "count"]
    assert results == [(Draft("x"), (1, 2))] * 3


@pytest.mark.parametrize(
    ("second", "complaint"), [(("two", lambda: (1, 2)), "returns="), (("one", list), "used twice")]
)
async def test_a_step_that_could_not_be_replayed_is_refused_at_once(lite, second, complaint):
    async def handle(_, ctx):
        assert ctx.attempt == 1
        await ctx.step("one", list)
        await ctx.step(*second)

    bus, _ = await run(lite, handle)
    assert complaint in (await bus.incidents())[0].reason


async def test_spending_counts_once_for_a_step_and_for_every_failed_attempt(rig):
    async def handle(_, ctx):
        ctx.spend(tokens=1)
        await ctx.step("inside", lambda: ctx.spend(tokens=100, cost=0.5))
        await ctx.step("after", list)
        ctx.spend(tokens=1000)
        assert ctx.attempt == 3

    bus, _ = await run(rig, handle)
    assert await rig.rows(bus, "SELECT tokens, cost FROM fiamme.sessions") == [(1103, 0.5)]


async def test_an_effect_is_not_repeated_by_a_retry(rig):
    posts, results, keys = [], [], set()

    async def handle(_, ctx):
        keys.add(ctx.effect_key("post"))
        results.append(await ctx.effect("post", lambda: posts.append(1) or "url"))
        assert ctx.attempt == 2

    await run(rig, handle)
    assert (posts, results, len(keys)) == ([1], ["url", "url"], 1)


async def test_racing_sessions_share_one_keyed_effect(rig):
    posts, results = [], []

    async def handle(n, ctx):
        async def post():
            posts.append(n)
            await asyncio.sleep(0.05)
            return n

        results.append(await ctx.effect("post", post, key="today"))
        results.append((await ctx.already("post", "today"), await ctx.already("post", "other")))

    await run(rig, handle, *range(8))
    assert len(posts) == 1
    assert results.count(posts[0]) == 8 and results.count((True, False)) == 8


@pytest.mark.parametrize(
    ("options", "acted_first", "calls", "result"),
    [
        ({"idempotent": True}, True, 2, "posted"),
        ({"not_done_on": ConnectionError}, False, 2, "posted"),
        ({"check": True}, True, 1, "found"),
        ({"check": True}, False, 2, "posted"),
    ],
)
async def test_an_unknown_outcome_is_repeated_only_when_safe(
    rig, options, acted_first, calls, result
):
    made, blog, results = [], [], []

    async def post(title):
        made.append(title)
        if acted_first or len(made) > 1:
            blog.append(title)
        if len(made) == 1:
            raise ConnectionError
        return "posted"

    async def handle(_, ctx):
        check = {"check": lambda title: title in blog and "found"} if "check" in options else {}
        results.append(await ctx.effect("post", post, "t", **options | check))

    await run(rig, handle)
    assert (len(made), results) == (calls, [result])


@pytest.mark.parametrize(("happened", "calls"), [(True, 1), (False, 2)])
async def test_an_effect_in_doubt_waits_for_a_person(rig, happened, calls):
    made = []

    async def post():
        made.append(1)
        if len(made) == 1:
            raise OSError("connection reset")

    async def handle(_, ctx):
        await ctx.effect("post", post)

    bus, agent = await run(rig, handle)
    [incident] = await bus.incidents()
    assert (incident.kind, len(made)) == ("in_doubt", 1) and "connection reset" in incident.reason
    with pytest.raises(FiammeError, match="--happened"):
        await bus.resume(incident.id)
    await bus.resume(incident.id, happened=happened)
    await bus.resume(incident.id, happened=not happened)
    await bus.serve(agent, until_idle=True)
    assert len(made) == calls and await rig.outcomes(bus) == {"done": 1}


async def test_check_is_not_asked_while_a_timed_out_thread_may_still_act(rig):
    bus, agent, go_on, log = await rig.bus(), Agent("a"), threading.Event(), []

    def post():
        go_on.wait(30)
        log.append("posted")
        return "url"

    @agent.on("in", timeout="200ms", attempts=50)
    async def handle(_, ctx):
        log.append(ctx.attempt)
        log.append(await ctx.effect("post", post, check=lambda: log.append("asked")))

    async with bus.running(agent):
        await bus.publish("in")
        await eventually(lambda: 2 in log)
        await rig.outlast(0.2)
        go_on.set()
        await eventually(lambda: "url" in log)
    assert [entry for entry in log if isinstance(entry, str)] == ["posted", "url"]


async def test_check_waits_for_a_cancelled_call_to_settle(lite):
    clock, times = asyncio.get_running_loop().time, {}

    async def post():
        try:
            await asyncio.Event().wait()
        finally:
            times["cancelled"] = clock()

    async def handle(_, ctx):
        await ctx.effect("post", post, check=lambda: times.setdefault("asked", clock()))

    await run(lite, handle, timeout="300ms")
    assert times["asked"] - times["cancelled"] >= 0.2


async def test_swallowing_an_unknown_outcome_does_not_allow_a_second_try(lite):
    made = []

    async def pay():
        made.append(1)
        raise TimeoutError

    async def handle(_, ctx):
        for call_id in ("first", "second"):
            with contextlib.suppress(Exception):
                await ctx.effect(call_id, pay)

    bus, _ = await run(lite, handle)
    assert [incident.kind for incident in await bus.incidents()] == ["in_doubt"] and made == [1]


async def test_a_keyed_effect_may_be_asked_for_twice_in_one_handling(lite):
    made, results = [], []

    async def handle(_, ctx):
        for order in ("a", "b", "a"):
            results.append(
                await ctx.effect("refund", lambda o: made.append(o) or o, order, key=order)
            )

    await run(lite, handle)
    assert (made, results) == (["a", "b"], ["a", "b", "a"])


async def test_a_step_beside_one_that_fails_is_not_paid_for_again(lite):
    paid, failed = [], asyncio.Event()

    async def flaky():
        if not failed.is_set():
            failed.set()
            raise ConnectionError

    async def slow():
        await failed.wait()
        await asyncio.sleep(0.1)
        paid.append(1)

    async def handle(_, ctx):
        await asyncio.gather(ctx.step("slow", slow), ctx.step("flaky", flaky))

    bus, _ = await run(lite, handle)
    assert paid == [1] and await lite.outcomes(bus) == {"done": 1}


@pytest.mark.parametrize("restart", [False, True])
async def test_a_thread_that_outlives_the_timeout_is_not_paid_for_again(rig, restart):
    bus, agent, go_on, paid, results = await rig.bus(), Agent("a"), threading.Event(), [], []

    def think():
        paid.append(1)
        return go_on.wait(30)

    @agent.on("in", timeout="200ms", attempts=1 if restart else 50)
    async def handle(_, ctx):
        if ctx.attempt == 2:
            go_on.set()
        results.append(await ctx.step("think", think))

    await bus.publish("in")
    if restart:
        async with bus.running(agent):
            [incident] = await eventually(bus.incidents)
            go_on.set()
            await eventually(lambda: rig.rows(bus, "SELECT 1 FROM fiamme.steps"))
        await bus.resume(incident.id)
    await bus.serve(agent, until_idle=True)
    assert (paid, results) == ([1], [True])


async def test_an_unannotated_effect_replays_the_same_value(lite):
    results = []

    async def handle(_, ctx):
        results.append(await ctx.effect("post", lambda: (1, 2)))
        assert ctx.attempt == 2

    await run(lite, handle)
    assert results == [(1, 2), (1, 2)]


async def test_retry_from_inside_an_effect_is_a_doubt_that_names_its_cure(lite):
    async def post():
        raise Retry(after=30)

    async def handle(_, ctx):
        await ctx.effect("post", post)

    bus, _ = await run(lite, handle)
    assert "not_done_on=Retry" in (await bus.incidents())[0].reason
