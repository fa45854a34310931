"""Ordinary handlers that catch failures, nest steps or race them, replayed."""

import asyncio
import contextlib
import sys
from types import SimpleNamespace

import pytest

from fiamme import Agent, Reject, Retry, UsageError
from fiamme.agents.attempt import replay

from .test_replay import New, Old, start

pytestmark = pytest.mark.once_only


@pytest.fixture
async def run(lite, monkeypatch):
    monkeypatch.setattr(replay, "GRACE_SECONDS", 0.2)
    return await start(lite)


class StatusError(Exception):
    """As an HTTP client's: the response cannot be stored."""

    def __init__(self, status):
        super().__init__(f"status {status}")
        self.response = SimpleNamespace(status=status)


def server(*statuses):
    """Answers with each status in turn, and then with 200."""
    waiting = list(statuses)

    async def ask(*_):
        if waiting:
            raise StatusError(waiting.pop(0))
        return "answer"

    return ask


@pytest.mark.parametrize("version", ["1", "2"])
async def test_a_retry_loop_that_reads_the_response_gets_its_stored_result(run, version):
    ask = server(429, 429)

    async def handle(_, ctx):
        for _ in range(3):
            try:
                answer = await ctx.step("ask", ask)
                break
            except StatusError as error:
                assert error.response.status == 429
        await ctx.effect("post", run.act, answer)

    await run.until_later("1", handle)
    assert await run.on(version, handle) == []
    assert run.log == ["answer"]


@pytest.mark.parametrize("ships_by", ["effect", "commit"])
async def test_a_step_that_fails_in_another_way_cannot_take_the_other_branch(run, ships_by):
    ask = server(402, 503)

    async def handle(_, ctx):
        try:
            await ctx.step("credit", ask)
        except StatusError as error:
            if error.response.status == 402:
                return await ctx.effect("refund", run.act, "refunded")
        if ships_by == "effect":
            await ctx.effect("ship", run.act, "shipped")

    await run.until_later("1", handle)
    assert await run.on("1", handle) == ["diverged"]
    assert run.log == ["refunded"]


async def test_a_fallback_model_and_a_clock_in_the_prompt_survive_a_deploy(run):
    primary, clock, answers = server(529), iter(range(9)), []

    async def handle(_, ctx):
        await ctx.step("plan", run.ask, f"plan at {next(clock)}")
        try:
            answers.append(await ctx.step("primary", primary))
        except StatusError:
            answers.append(await ctx.step("fallback", run.ask, "fallback"))
        await ctx.effect("post", run.act, "posted")

    await run.until_later("1", handle)
    assert await run.on("2", handle) == []
    assert answers == ["answer to fallback"] * 2
    assert run.log == ["plan at 0", "fallback", "posted"]


@pytest.mark.parametrize("nested", ["all", "compensation"])
async def test_a_compensation_inside_a_step_keeps_its_branch(run, nested):
    reserve = server(409)

    async def handle(_, ctx):
        async def refund():
            await ctx.effect("refund", run.act, "refunded")
            if not ctx.retries:
                raise Retry(after=0)

        async def order():
            try:
                await ctx.step("reserve", reserve)
            except StatusError:
                await (refund() if nested == "all" else ctx.step("undo", refund))
            else:
                await ctx.effect("ship", run.act, "shipped")

        async def not_raised_from_the_except_block():
            with contextlib.suppress(Retry):
                return await order()
            raise Retry(after=0)

        if nested == "all":
            await ctx.step("order", not_raised_from_the_except_block)
        else:
            await not_raised_from_the_except_block()

    assert await run.on("1", handle) == []
    assert run.log == ["refunded"]


@pytest.mark.parametrize(("names", "held"), [(["pay"], ["diverged"]), (["refund", "mail"], [])])
async def test_an_effect_renamed_inside_an_unfinished_step_diverges(run, names, held):
    def version(names, last):
        async def handle(_, ctx):
            async def tools():
                for name in names:
                    await ctx.effect(name, run.act, name)
                last()

            await ctx.step("tools", tools)

        return handle

    def later():
        raise Retry(after="1h")

    await run.until_later("1", version(["refund"], later))
    assert await run.on("2", version(names, list)) == held
    assert run.log == (["refund"] if held else names)


async def test_a_step_that_holds_an_effect_does_not_run_again(run):
    def version(prompt):
        async def handle(_, ctx):
            async def write_and_post(prompt):
                await ctx.effect("post", run.act, run.ask(prompt))

            await ctx.step("write", write_and_post, prompt)

        return handle

    await run.until_later("1", version("old"))
    assert await run.on("2", version("new")) == []
    assert run.log == ["old", "answer to old"]


async def test_already_does_not_excuse_an_effect_whose_outcome_is_unknown(run):
    def refund():
        run.act("refunded")
        raise Retry(after="1h")

    async def old(_, ctx):
        await ctx.effect("refund", refund, idempotent=True)

    async def new(_, ctx):
        if not await ctx.already("refund"):
            await ctx.effect("pay back", run.act, "refunded")

    await run.until_later("1", old)
    assert await run.on("2", new) == ["diverged"]
    assert run.log == ["refunded"]


async def test_a_call_that_the_first_release_stored_counts_as_an_act(run):
    payer, paid = run.rig.listener("pay", "payer")

    async def handle(_, ctx):
        await ctx.call("pay out", "pay", await ctx.step("amount", run.ask, "amount"))
        if not run.log.count("resumed"):
            raise Reject("stop")

    assert await run.on("1", handle, payer) == ["failed"]
    await run.rig.execute(run.bus, "DELETE FROM fiamme.steps WHERE kind = 'calls'")
    as_released = "version = NULL, digest = NULL, position = NULL, follows = NULL, lead = NULL"
    await run.rig.execute(run.bus, f"UPDATE fiamme.steps SET {as_released}")
    with pytest.raises(UsageError, match="call 'pay out' was based on"):
        await run.resume(forget=["amount"])
    run.act("resumed")
    await run.resume()
    assert await run.on("2", handle, payer) == [] and len(paid) == 1


async def test_the_winner_of_a_race_wins_again_in_new_code(run):
    winners = []

    async def model(name):
        if (name == "slow") == (not winners):
            await asyncio.Event().wait()
        return name

    async def handle(_, ctx):
        racers = [asyncio.create_task(ctx.step(name, model, name)) for name in ("slow", "quick")]
        [winner], [loser] = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        winners.append(winner.result())
        await ctx.effect("post", run.act, winner.result())

    await run.until_later("1", handle)
    assert await run.on("2", handle) == []
    assert winners == ["quick"] * 2 and run.log == ["quick"]


class Abort(BaseException):
    pass


@pytest.mark.parametrize("in_task", [False, True, "gather"])
@pytest.mark.parametrize(
    "error",
    [Abort(), asyncio.CancelledError(), GeneratorExit(), BaseExceptionGroup("", [SystemExit()]), 3],
)
async def test_whatever_a_step_raises_fails_only_its_message(run, error, in_task):
    async def fail():
        if error == 3:
            await asyncio.to_thread(sys.exit, error)
        raise error

    async def handle(_, ctx):
        if not in_task:
            await ctx.step("fail", fail)
        if in_task == "gather":
            await asyncio.gather(ctx.step("fail", fail))
        async with asyncio.TaskGroup() as group:
            task = group.create_task(ctx.step("fail", fail))
        task.result()

    assert await run.on("1", handle, attempts=1) == ["failed"]


async def test_the_results_of_acts_that_no_longer_decode_repeat_nothing(run):
    pricer, got = Agent("pricer"), []

    @pricer.on("price")
    async def price(_):
        run.act("priced")
        return Old(3)

    def version(kind):
        async def handle(_, ctx):
            got.append(await ctx.effect("buy", lambda: run.act("bought") or Old(3), returns=kind))
            await ctx.call("price", "price", returns=kind)

        return handle

    await run.until_later("1", version(Old), pricer)
    assert await run.on("2", version(New), pricer, attempts=1) == ["failed"]
    assert got == [Old(3), {"price": 3}] and run.log == ["bought", "priced"]


async def test_a_caught_exception_whose_class_is_gone_diverges(run):
    gone = type("Gone", (Exception,), {})

    def reserve():
        raise gone

    async def handle(_, ctx):
        try:
            await ctx.step("reserve", reserve)
        except gone:
            await ctx.effect("refund", run.act, "refunded")

    await run.until_later("1", handle)
    gone.__qualname__ = "Renamed"
    assert await run.on("2", handle) == ["diverged"]


@pytest.mark.parametrize("error", [KeyError("stock"), StatusError(503)])
@pytest.mark.parametrize("first", ["result", "failure"])
async def test_a_failure_keeps_its_place_among_results(run, first, error):
    async def give(what):
        await asyncio.sleep(0.01 if what == first else 0.1)
        if what == "failure":
            raise error
        return what

    async def handle(_, ctx):
        tasks = [asyncio.create_task(ctx.step(w, give, w)) for w in ("result", "failure")]
        [winner], _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*tasks, return_exceptions=True)
        what = "failure" if winner.exception() else "result"
        await ctx.effect(what, run.act, what)

    await run.until_later("1", handle)
    assert await run.on("1", handle) == []
    assert run.log == [first]


class Slotted(Exception):
    __slots__ = ("code",)


@pytest.mark.parametrize("detail", ["cause", "slot"])
async def test_a_branch_on_an_exceptions_cause_or_slot_is_taken_again(run, detail):
    def book():
        if detail == "cause":
            raise RuntimeError("no booking") from TimeoutError()
        (error := Slotted()).code = 408
        raise error

    async def handle(_, ctx):
        try:
            await ctx.step("book", book)
        except Exception as error:
            timed_out = isinstance(error.__cause__, TimeoutError) or hasattr(error, "code")
            what = "rebook" if timed_out else "refund"
            await ctx.effect(what, run.act, what)

    await run.until_later("1", handle)
    assert await run.on("1", handle) == []
    assert run.log == ["rebook"]


@pytest.mark.parametrize(
    ("payees", "incidents", "paid"),
    [
        (["tax", "seller"], ["diverged"], ["seller"]),
        (["the seller", "courier"], [], ["seller", "courier"]),
    ],
)
async def test_a_deploy_that_shifts_numbered_effects_repeats_none(run, payees, incidents, paid):
    def paying(payees):
        async def handle(_, ctx):
            for number, payee in enumerate(payees):
                await ctx.effect(f"pay {number}", run.act, payee)

        return handle

    await run.until_later("1", paying(["seller"]))
    assert await run.on("2", paying(payees)) == incidents
    assert run.log == paid


@pytest.mark.parametrize("kind", ["step", "wait"])
async def test_results_that_are_ready_together_arrive_the_same_in_a_replay(run, kind):
    seen = []

    async def give():
        return 1

    async def handle(_, ctx):
        start = ctx.step if kind == "step" else lambda name, _: ctx.wait(name, 1)
        tasks = {asyncio.create_task(start(name, give)): name for name in ("approve", "withdraw")}
        done, rest = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in rest:
            task.cancel()
        seen.append(sorted(tasks[task] for task in done))
        await ctx.effect(seen[-1][-1], run.act, seen[-1][-1])

    for name in ("withdraw", "approve"):
        await run.bus.signal(name, 1)
    await run.until_later("1", handle)
    assert await run.on("1", handle) == []
    assert seen[0] == seen[-1] and len(run.log) == 1


async def test_another_effect_may_have_the_old_arguments_of_a_changed_one(run):
    async def old(_, ctx):
        await ctx.effect("email", run.act, "order")

    async def new(_, ctx):
        await ctx.effect("email", run.act, "order, reworded")
        await ctx.effect("ship", run.act, "order")

    await run.until_later("1", old)
    assert (await run.on("2", new), run.log) == ([], ["order", "order"])


@pytest.mark.parametrize("second", [ConnectionError(), StatusError(502)])
async def test_a_retry_loop_that_acts_between_tries_still_reads_the_status(run, second):
    errors, statuses = [StatusError(503), second], []

    def fetch():
        if errors:
            raise errors.pop(0)

    async def handle(_, ctx):
        for n in range(3):
            try:
                await ctx.step("fetch", fetch)
                break
            except StatusError as error:
                statuses.append((n, error.response.status))
            except ConnectionError:
                statuses.append((n, None))
            await ctx.effect(f"warn {n}", run.act, "warned")
        await ctx.effect("post", run.act, "posted")

    await run.until_later("1", handle)
    assert (await run.on("1", handle), run.log) == ([], ["warned", "warned", "posted"])
    assert statuses[:2] == statuses[2:]


async def test_a_retry_loop_with_more_errors_than_are_stored_takes_no_other_branch(run):
    errors = [(KeyError, IndexError)[n % 2](n) for n in range(30)]

    def fetch():
        raise errors.pop(0) if errors else KeyError

    async def handle(_, ctx):
        missing = 0
        for _ in range(30):
            try:
                await ctx.step("fetch", fetch)
            except LookupError as error:
                missing += isinstance(error, KeyError)
        await ctx.effect(f"report {missing}", run.act, missing)

    await run.until_later("1", handle)
    assert (await run.on("1", handle), run.log) == (["diverged"], [15])
