"""Results that overlapped come back in their order, and waiting for that does no harm."""

import asyncio
import contextlib
import random

import pytest

from fiamme import Agent, Retry
from fiamme.agents.attempt import replay
from fiamme.agents.attempt.order import Order, Place

from .test_replay import start
from .test_replay_branches import StatusError

pytestmark = pytest.mark.once_only


@pytest.fixture
async def run(lite, monkeypatch):
    monkeypatch.setattr(replay, "GRACE_SECONDS", 0.2)
    return await start(lite)


@pytest.fixture
def endless_grace(run, monkeypatch):
    """A replay that waits for an operation that will not come then hangs, and fails its test."""
    monkeypatch.setattr(replay, "GRACE_SECONDS", 3600)


@pytest.mark.parametrize("seed", range(12))
async def test_retries_and_failures_come_back_in_their_order(run, seed):
    rng, orders = random.Random(seed), []
    kinds = rng.choices(["result", "failure", "retry", "inexact retry"], k=5)
    pauses = [[rng.randrange(1, 9) / 100 for _ in range(2)] for _ in kinds]

    async def call(n, tried):
        await asyncio.sleep(pauses[n][tried])
        if kinds[n] == "failure" or ("retry" in kinds[n] and not tried):
            raise StatusError(503) if kinds[n] == "inexact retry" else KeyError(n)

    async def branch(ctx, n):
        for tried in range(1 + ("retry" in kinds[n])):
            with contextlib.suppress(KeyError, StatusError):
                await ctx.step(f"step {n}", lambda tried=tried: call(n, tried))
                break
        orders[-1].append(n)

    async def handle(_, ctx):
        orders.append([])
        await asyncio.gather(*(branch(ctx, n) for n in range(len(kinds))))
        await ctx.effect("report", run.act, "done")

    await run.until_later("1", handle)
    assert await run.on("1", handle) == []
    assert orders[0] == orders[1] and run.log == ["done"]


async def test_a_result_does_not_overtake_a_step_that_was_cut_short_before_it(run):
    orders, cut_short = [], asyncio.Event()

    async def handle(_, ctx):
        async def hurried():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ctx.step("hurried", asyncio.Event().wait), 0.3)
            orders[-1].append("hurried")
            cut_short.set()

        async def patient():
            await ctx.step("patient", cut_short.wait)
            orders[-1].append("patient")

        orders.append([])
        await asyncio.gather(patient(), hurried())
        await ctx.effect("report", run.act, "done")

    await run.until_later("1", handle)
    assert await run.on("1", handle) == []
    assert orders == [["hurried", "patient"]] * 2


async def with_wait_for(check, seconds):
    await asyncio.wait_for(check, seconds)


async def with_timeout(check, seconds):
    async with asyncio.timeout(seconds):
        await check


async def with_wait(check, seconds):
    _, late = await asyncio.wait([asyncio.create_task(check)], timeout=seconds)
    if late:
        late.pop().cancel()
        raise TimeoutError


@pytest.mark.parametrize(
    ("hurry", "incidents"), [(with_wait_for, []), (with_timeout, []), (with_wait, ["diverged"])]
)
async def test_a_timeout_while_a_result_waits_for_its_turn_takes_no_other_branch(
    run, hurry, incidents
):
    timeouts = [None, 0.01]

    async def handle(_, ctx):
        searched, seconds = asyncio.Event(), timeouts.pop(0)

        async def back_off():
            await asyncio.sleep(0.3)
            await ctx.step("search", int)
            searched.set()

        async def check():
            try:
                await hurry(ctx.step("check", searched.wait), seconds)
            except TimeoutError:
                await ctx.effect("refund", run.act, "refund")
            else:
                await ctx.effect("ship", run.act, "ship")

        await asyncio.gather(back_off(), check())

    await run.until_later("1", handle)
    assert (await run.on("1", handle), run.log) == (incidents, ["ship"])


@pytest.mark.parametrize("last", ["wait", "step"])
@pytest.mark.parametrize(("effects", "pause"), [(5, 0), (0, 0.3)])
async def test_a_new_result_does_not_overtake_recorded_ones(run, last, effects, pause):
    told = asyncio.Event()

    async def fail_once():
        if not told.is_set():
            await told.wait()
            raise Retry(after="1h")

    async def handle(_, ctx):
        async def work():
            for n in range(effects):
                await ctx.effect(f"part {n}", int)
            await asyncio.sleep(pause)
            await ctx.step("sum up", int)
            return "work"

        async def other():
            await (ctx.wait("approval", 1) if last == "wait" else ctx.step("flaky", fail_once))
            return "other"

        for n, ended in enumerate(asyncio.as_completed([work(), other()])):
            await ctx.effect(f"tell {n}", run.act, await ended)
            told.set()

    assert (await run.on("1", handle), run.log) == ([], ["work"])
    await run.bus.signal("approval", 1)
    await run.rig.execute(run.bus, "UPDATE fiamme.work SET due = 0")
    assert (await run.on("1", handle), run.log) == ([], ["work", "other"])


async def test_an_order_that_plain_sleeps_have_changed_shifts_no_effect(run):
    pauses = iter([0.01, 3600, 0.5, 0.01])

    async def handle(_, ctx):
        async def branch(name, pause):
            await asyncio.sleep(pause)
            await ctx.step(name, asyncio.sleep, 0.01)
            return name

        beside = asyncio.create_task(ctx.step("beside", asyncio.sleep, 0.2))
        await asyncio.sleep(0)
        branches = [branch(name, next(pauses)) for name in ("first", "second")]
        for n, ended in enumerate(asyncio.as_completed(branches)):
            await ctx.effect(f"tell {n}", run.act, await ended)
            await beside
            if not ctx.retries:
                raise Retry(after=0)

    assert (await run.on("1", handle), run.log) == (["diverged"], ["first"])


async def test_a_timeout_spares_a_waiting_result_that_no_act_was_based_on(run):
    async def handle(_, ctx):
        searched = asyncio.Event()

        async def back_off():
            await asyncio.sleep(0.3)
            await ctx.step("search", int)
            searched.set()

        check = with_timeout(ctx.step("check", searched.wait), 0.01 if ctx.retries else None)
        await asyncio.gather(back_off(), check)
        if not ctx.retries:
            raise Retry(after=0)

    assert await run.on("1", handle, attempts=1) == []


async def side_by_side(ctx, *names):
    await asyncio.gather(*(ctx.step(name, asyncio.sleep, 0) for name in names))


@pytest.mark.usefixtures("endless_grace")
@pytest.mark.parametrize("kind", ["step", "idempotent effect", "call"])
async def test_a_result_does_not_wait_for_a_branch_that_the_handler_gave_up(run, kind):
    mailer, failures = Agent("mailer"), [TimeoutError()]

    @mailer.on("mail")
    async def mail(_):
        await asyncio.sleep(0.5)

    def send():
        if failures:
            raise failures.pop()

    async def handle(_, ctx):
        try:
            if kind == "step":
                await ctx.step("mail", send)
            elif kind == "call":
                await asyncio.wait_for(ctx.call("mail", "mail"), None if ctx.retries else 0.1)
            else:
                await ctx.effect("mail", send, idempotent=True)
        except TimeoutError:
            await side_by_side(ctx, "who", "why")
            await ctx.effect("alert", run.act, "alert")
            raise Retry(after=0) from None
        await ctx.effect("close", run.act, "close")

    assert await run.on("1", handle, mailer) == []
    assert run.log == ["alert", "close"]


@pytest.mark.usefixtures("endless_grace")
@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.parametrize("where", ["in front", "in a branch"])
async def test_an_added_step_does_not_wait_for_the_results_behind_it(run, where, version):
    def handler(added):
        async def handle(_, ctx):
            async def add(here):
                if added == here:
                    await ctx.step("added", run.ask, "added")

            async def first():
                await add("in a branch")
                await ctx.step("first", int)
                first_ended.set()

            first_ended = asyncio.Event()
            await add("in front")
            await asyncio.gather(first(), ctx.step("second", first_ended.wait))
            await ctx.effect("post", run.act, "posted")

        return handle

    await run.until_later("1", handler(None))
    assert await run.on(version, handler(where)) == []
    assert run.log == ["posted", "added"]


@pytest.mark.usefixtures("endless_grace")
async def test_a_step_added_before_a_losers_cancellation_does_not_wait_for_it(run):
    def handler(adds):
        async def handle(_, ctx):
            loser = asyncio.create_task(ctx.step("slow", asyncio.Event().wait))
            await ctx.step("quick", asyncio.sleep, 0.01)
            if adds:
                await ctx.step("added", run.ask, "added")
            loser.cancel()
            await asyncio.wait([loser])
            await ctx.effect("post", run.act, "posted")

        return handle

    await run.until_later("1", handler(False))
    assert await run.on("2", handler(True)) == []
    assert run.log == ["posted", "added"]


@pytest.mark.parametrize("cancelled_by", ["timeout", "task group"])
async def test_a_cancellation_that_a_stored_result_outlasts_still_arrives(run, cancelled_by):
    is_replay = []

    async def handle(_, ctx):
        searched = asyncio.Event()

        async def back_off():
            await asyncio.sleep(0.3)
            await ctx.step("search", int)
            searched.set()

        async def work():
            await ctx.step("check", searched.wait)
            await ctx.effect("ship", run.act, "ship")
            if is_replay:
                await asyncio.Event().wait()

        async def check():
            try:
                if cancelled_by == "timeout":
                    await with_timeout(work(), 0.01 if is_replay else None)
                else:
                    async with asyncio.TaskGroup() as group:
                        task = group.create_task(work())
                        if is_replay:
                            group.create_task(with_timeout(asyncio.wait([task]), 0.01))
            except* TimeoutError:
                run.act("gave up")

        await asyncio.gather(back_off(), check())

    await run.until_later("1", handle)
    is_replay.append(True)
    assert (await run.on("1", handle), run.log) == ([], ["ship", "gave up"])


async def test_a_result_that_is_ready_with_a_stored_one_comes_after_it():
    async def never(*_):
        return False

    order, stored = Order(never), Place(1, 0, 0.0)
    order.load([stored], 1)
    order.leave(order.begin(stored), delivered=True)
    handler = asyncio.create_task(asyncio.sleep(0))
    await order.wait_for_turn(order.new(0, 0.0))
    assert handler.done()
