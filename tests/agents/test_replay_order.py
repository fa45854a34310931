"""Results that overlapped come back in their order, and waiting for that does no harm."""

import asyncio
import contextlib
import random
from functools import partial

import pytest

from fiamme import Agent, Reject, Retry
from fiamme.agents.attempt import order, replay
from fiamme.agents.attempt.journal import Journal
from fiamme.agents.attempt.order import Place
from fiamme.agents.context.effects import Effect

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


async def search_late(ctx, searched):
    """A replay sleeps here too, so a result that came after the search waits for its turn."""
    await asyncio.sleep(0.3)
    await ctx.step("search", int)
    searched.set()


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

        async def check():
            try:
                await hurry(ctx.step("check", searched.wait), seconds)
            except TimeoutError:
                await ctx.effect("refund", run.act, "refund")
            else:
                await ctx.effect("ship", run.act, "ship")

        await asyncio.gather(search_late(ctx, searched), check())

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

        check = with_timeout(ctx.step("check", searched.wait), 0.01 if ctx.retries else None)
        await asyncio.gather(search_late(ctx, searched), check)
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

        await asyncio.gather(search_late(ctx, searched), check())

    await run.until_later("1", handle)
    is_replay.append(True)
    assert (await run.on("1", handle), run.log) == ([], ["ship", "gave up"])


async def test_a_result_that_is_ready_with_a_stored_one_comes_after_it():
    async def never(*_):
        return False

    outcomes, stored = order.Order(never), Place(1, 0, 0.0)
    outcomes.load([stored], 1)
    outcomes.deliver(outcomes.begin(stored))
    handler = asyncio.create_task(asyncio.sleep(0))
    await outcomes.wait_for_turn(outcomes.new(0, 0.0))
    assert handler.done()


@pytest.mark.usefixtures("endless_grace")
async def test_a_gather_that_partly_failed_does_not_wait_for_what_follows_it(run):
    checker = Agent("checker")

    @checker.on("check")
    async def check(n):
        if n:
            raise Reject("bad")

    async def handle(_, ctx):
        await ctx.gather("check", "check", [0, 1], return_exceptions=True)
        await side_by_side(ctx, "pack", "label")
        await ctx.effect("ship", run.act, "ship")
        if not ctx.retries:
            raise Retry(after=0)
        run.act("finished")

    assert await run.on("1", handle, checker) == ["failed"]
    assert run.log == ["ship", "finished"]


@pytest.mark.usefixtures("endless_grace")
@pytest.mark.parametrize("cause", ["a sibling fails", "a timer ends"])
async def test_an_unfinished_step_does_not_wait_for_a_branch_that_was_given_up(run, cause):
    async def handle(_, ctx):
        async def mail():
            if not ctx.retries:
                await asyncio.Event().wait()

        def check():
            if not ctx.retries:
                raise TimeoutError

        mailing = asyncio.create_task(ctx.step("mail", mail))
        try:
            if cause == "a sibling fails":
                await ctx.step("check", check)
            await with_timeout(asyncio.shield(mailing), None if ctx.retries else 0.05)
        except TimeoutError:
            await ctx.step("why", int)
            await ctx.effect("alert", run.act, "alert")
            mailing.cancel()
            raise Retry(after=0) from None
        run.act("finished")

    assert (await run.on("1", handle), run.log) == ([], ["alert", "finished"])


async def test_the_second_try_of_a_step_comes_after_what_was_acted_on_beside_it(run):
    errors, booked = [ConnectionError(), Retry(after=0)], asyncio.Event()

    async def flaky():
        if len(errors) == 1:
            await booked.wait()
        if errors:
            raise errors.pop(0)

    async def handle(_, ctx):
        async def retrying():
            while True:
                with contextlib.suppress(ConnectionError):
                    await ctx.step("flaky", flaky)
                    return "retrying"

        async def sleepy():
            await asyncio.sleep(0.2)
            return await ctx.step("sleepy", str, "sleepy")

        first, second = asyncio.as_completed([retrying(), sleepy()])
        await ctx.effect(f"book {(winner := await first)}", run.act, winner)
        booked.set()
        await second

    assert (await run.on("1", handle), run.log) == ([], ["sleepy"])


async def test_a_result_that_overtook_a_stored_one_stays_before_it(run):
    async def handle(_, ctx):
        stored, overtaken = asyncio.Event(), asyncio.Event()

        async def ask():
            if not ctx.retries:
                await stored.wait()
                raise Retry(after=0)

        async def old():
            if ctx.retries == 1:
                await overtaken.wait()
            await ctx.step("old", int)
            stored.set()
            return "old"

        async def new():
            await ctx.step("new", ask)
            return "new"

        beside = asyncio.create_task(ctx.step("beside", asyncio.Event().wait))
        await asyncio.sleep(0)
        ends = []
        try:
            for ended in asyncio.as_completed([old(), new()]):
                ends.append(await ended)
                overtaken.set()
        finally:
            beside.cancel()
        await ctx.effect(f"book {ends[0]}", run.act, ends[0])
        if ctx.retries == 1:
            raise Retry(after=0)

    assert (await run.on("1", handle), run.log) == ([], ["new"])


async def test_each_try_of_a_retry_loop_that_lost_a_race_ends_as_it_did(run):
    async def handle(_, ctx):
        errors, is_retrying = [ConnectionError()], asyncio.Event()

        async def primary():
            if errors:
                raise errors.pop()
            is_retrying.set()
            await asyncio.Event().wait()

        async def retrying():
            while True:
                with contextlib.suppress(ConnectionError):
                    return await ctx.step("primary", primary)

        loser = asyncio.create_task(retrying())
        await ctx.step("backup", is_retrying.wait)
        loser.cancel()
        await asyncio.wait([loser])
        await ctx.effect("post", run.act, "posted")

    await run.until_later("1", handle)
    assert (await run.on("1", handle), run.log) == ([], ["posted"])


async def test_a_loser_whose_result_is_stored_goes_no_further(run, monkeypatch):
    monkeypatch.setattr(order, "REACTION_SECONDS", 3600)

    async def old(_, ctx):
        await side_by_side(ctx, "winner", "removed", "loser")

    async def new(_, ctx):
        async def lose():
            await ctx.step("loser", asyncio.sleep, 0)
            run.act("went on")

        loser = asyncio.create_task(lose())
        await asyncio.sleep(0)
        await ctx.step("winner", asyncio.sleep, 0)
        await asyncio.sleep(0)
        loser.cancel()
        await asyncio.wait([loser])

    await run.until_later("1", old)
    assert (await run.on("2", new), run.log) == ([], [])


async def test_an_unfinished_effect_does_not_start_after_a_timeout_that_was_put_off(run):
    async def handle(_, ctx):
        searched = asyncio.Event()

        def charge():
            run.act("charge")
            raise Retry(after=0)

        async def pay():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.01 if ctx.retries else None):
                    await ctx.step("check", searched.wait)
                    await ctx.effect("charge", charge, idempotent=True)

        await asyncio.gather(search_late(ctx, searched), pay())

    assert (await run.on("1", handle), run.log) == ([], ["charge"])


async def test_a_cancellation_out_of_turn_does_not_shorten_the_gap_after_a_result():
    async def begun(*_):
        return True

    result, cancelled, later = places = [Place(n, 0, 0.0) for n in (1, 2, 3)]
    outcomes = order.Order(begun)
    outcomes.load(places, 3)
    for place in places:
        outcomes.begin(place)
    outcomes.deliver(cancelled)
    waiting = asyncio.create_task(outcomes.wait_for_turn(later))
    for _ in range(order.TURNS_BETWEEN_OUTCOMES - 1):
        await asyncio.sleep(0)
    outcomes.deliver(result)
    await order.let_others_run()
    assert not waiting.done()
    await waiting


@pytest.mark.usefixtures("endless_grace")
@pytest.mark.parametrize("beside", [False, True])
async def test_a_step_of_one_attempt_alone_does_not_hold_up_later_ones(run, beside):
    async def handle(_, ctx):
        logged_in = asyncio.Event()

        async def work():
            if ctx.retries == 1:
                await ctx.step("log in", asyncio.sleep, 0)
            logged_in.set()
            await ctx.step("submit", int)

        others = [ctx.step("watch", logged_in.wait)] if beside and ctx.retries == 1 else []
        await asyncio.gather(*others, work())
        if ctx.retries < 3:
            raise Retry(after=0)
        run.act("finished")

    assert (await run.on("1", handle), run.log) == ([], ["finished"])


async def test_an_answer_that_was_stored_with_no_place_comes_after_the_stored_results(run):
    quoter, told = Agent("quoter"), asyncio.Event()

    @quoter.on("quote")
    async def quote(_):
        await told.wait()
        return "call"

    async def handle(_, ctx):
        tasks = [asyncio.create_task(ctx.call("quote", "quote"))]
        tasks.append(asyncio.create_task(ctx.step("guess", str, "step")))
        for n, ended in enumerate(asyncio.as_completed(tasks)):
            await ctx.effect(f"tell {n}", partial(run.act, await ended))
            told.set()
            if not ctx.retries:
                await asyncio.wait(tasks)
                return

    await run.until_later("1", handle, quoter)
    unplace = "UPDATE fiamme.steps SET position = NULL WHERE kind = 'calls'"
    await run.rig.execute(run.bus, unplace)
    assert (await run.on("1", handle, quoter), run.log) == ([], ["step", "call"])


@pytest.mark.parametrize(("slow", "incidents"), [("journal", []), ("effect", ["diverged"])])
async def test_a_timeout_while_the_ledger_is_read_takes_no_other_branch(
    run, monkeypatch, slow, incidents
):
    async def handle(_, ctx):
        try:
            await with_timeout(ctx.effect("check", int), 0.05 if ctx.retries else None)
        except TimeoutError:
            await ctx.effect("refund", run.act, "refund")
        else:
            await ctx.effect("ship", run.act, "ship")

    await run.until_later("1", handle)
    owner, name = (Journal, "_read") if slow == "journal" else (Effect, "_begin")
    read = getattr(owner, name)

    async def read_slowly(self):
        await asyncio.sleep(0.3)
        return await read(self)

    monkeypatch.setattr(owner, name, read_slowly)
    assert (await run.on("1", handle), run.log) == (incidents, ["ship"])
