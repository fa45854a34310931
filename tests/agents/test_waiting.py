"""Questions, signals, timeouts and parking."""

import asyncio
import contextlib
import time

import pytest

from fiamme import Agent, NoAnswer, UsageError
from fiamme.agents.context import call_exchange
from fiamme.agents.worker import queue
from fiamme.agents.worker.worker import Options
from fiamme.bus.store.pruning import prune
from fiamme.client import core_of
from fiamme.protocols.settings.rules import Rule, Rules
from fiamme.testing import Harness
from tests.support import eventually


def agent_with(handler, version=None, **options):
    agent = Agent("clerk", version=version)
    agent.on("in", **options)(handler)
    return agent


def running(bus, *agents, park_after=0.02):
    return core_of(bus).worker(agents, Options(park_after=park_after))


async def serve(bus, *agents):
    async with running(bus, *agents) as worker:
        await worker.until_finished(or_idle=True)


async def states(rig, bus):
    return [state for (state,) in await rig.rows(bus, "SELECT state FROM fiamme.work ORDER BY seq")]


async def parked(rig, bus, count=1):
    async def enough():
        return (await states(rig, bus)).count("parked") == count

    await eventually(enough)


async def test_a_parked_handler_wakes_with_its_answer_and_repeats_nothing(rig):
    bus, log = await rig.bus(), []

    async def handle(order, ctx):
        log.append(f"start {ctx.attempt}")
        draft = await ctx.step("draft", lambda now: log.append("step") or "draft", time.time())
        try:
            log.append(await ctx.wait("approval", order, ask={"text": draft}, returns=bool))
        finally:
            log.append("finally")

    receipt = await bus.publish("in", 7)
    await serve(bus, agent_with(handle, "1"))
    [wait] = await bus.waits()
    assert (wait.name, wait.key, wait.ask, wait.due) == ("approval", "7", {"text": "draft"}, None)
    assert (wait.session, wait.agent, wait.tenant) == (receipt.session, "clerk", None)

    first, second = [await bus.signal("approval", 7, answer) for answer in (True, False)]
    assert (first.duplicate, second.duplicate, second.id) == (False, True, first.id)
    assert await bus.waits() == []
    await serve(bus, agent_with(handle, "2"))
    assert log == ["start 1", "step", "finally", "start 1", True, "finally"]
    assert await rig.outcomes(bus) == {"done": 1}
    assert (await bus.signal("approval", 7, False)).duplicate


@pytest.mark.parametrize("early", [True, False])
async def test_a_prompt_answer_needs_no_second_start(rig, early):
    bus, answers = await rig.bus(), []

    async def handle(_, ctx):
        answers.append("start")
        answers.append(await ctx.wait("q", "k"))

    if early:
        await bus.signal("q", "k", "yes")
    async with running(bus, agent_with(handle), park_after=60):
        await bus.publish("in")
        if not early:
            await eventually(bus.waits)
            await bus.signal("q", "k", "yes")
        await eventually(lambda: len(answers) == 2)
    assert answers == ["start", "yes"]


async def test_of_racing_signals_the_handler_gets_the_one_that_was_no_duplicate(rig):
    bus, answers = await rig.bus(), []

    async def handle(_, ctx):
        answers.append(await ctx.wait("q", "k"))

    async with running(bus, agent_with(handle)), running(await rig.bus(), agent_with(handle)):
        await bus.publish("in")
        await parked(rig, bus)
        receipts = await asyncio.gather(*(bus.signal("q", "k", n) for n in range(8)))
        await eventually(lambda: rig.outcomes(bus))
    assert answers == [n for n, receipt in enumerate(receipts) if not receipt.duplicate]


@pytest.mark.parametrize("in_time", [True, False])
async def test_the_brokers_time_decides_though_no_worker_ran(rig, in_time):
    bus, log = await rig.bus(), []

    async def handle(_, ctx):
        try:
            log.append(await ctx.wait("q", "k", timeout="1h"))
        except NoAnswer:
            await ctx.effect("remind", log.append, "reminded")
            log.append(await ctx.wait("q", "k"))
        assert ctx.attempt == 2

    async def expire():
        await rig.execute(bus, "UPDATE fiamme.waits SET due = :now", now=time.time())
        await rig.execute(bus, "UPDATE fiamme.work SET due = 0")

    await bus.publish("in")
    await serve(bus, agent_with(handle))
    for event in (bus.signal("q", "k", "yes"), expire())[:: 1 if in_time else -1]:
        await event
    await serve(bus, agent_with(handle))
    assert log == ["reminded"] * (not in_time) + ["yes", "yes"]


async def test_a_signal_at_the_timeout_has_one_winner_in_every_replay(rig):
    bus, seen = await rig.bus(), {}

    async def handle(n, ctx):
        try:
            outcome = await ctx.wait("q", n, timeout="1s")
        except NoAnswer:
            outcome = "timeout"
        seen.setdefault(n, []).append(outcome)
        assert ctx.attempt == 3

    async def signal_at_timeout(wait):
        await asyncio.sleep(wait.due - time.time() + (int(wait.key) - 8) / 2000)
        await bus.signal("q", wait.key, "yes")

    async with running(bus, agent_with(handle)), running(await rig.bus(), agent_with(handle)):
        signalling = {}
        await bus.publish_many("in", range(16))
        while await rig.outcomes(bus) != {"done": 16}:
            for wait in await bus.waits():
                if wait.key not in signalling:
                    signalling[wait.key] = asyncio.create_task(signal_at_timeout(wait))
            await asyncio.sleep(0.05)
        await asyncio.gather(*signalling.values())
    assert all(outcomes == outcomes[:1] * 3 for outcomes in seen.values()) and len(seen) == 16


async def test_waits_side_by_side_get_their_own_answers(rig):
    bus, answers = await rig.bus(), []

    async def handle(_, ctx):
        answers.append(await asyncio.gather(ctx.wait("legal", 1), ctx.wait("finance", 1)))

    await bus.publish("in")
    for name, still_open in (("finance", ["legal"]), ("legal", [])):
        await serve(bus, agent_with(handle))
        await bus.signal(name, 1, f"{name} agrees")
        await bus.signal(name, 2, "another question")
        await bus.signal(name, 1, "another tenant", tenant="acme")
        assert [wait.name for wait in await bus.waits()] == still_open
    await serve(bus, agent_with(handle))
    assert answers == [["legal agrees", "finance agrees"]]


@pytest.mark.parametrize("order", ["ab", "ba"])
async def test_the_first_of_several_waits_wins_in_every_replay(rig, order):
    bus, winners = await rig.bus(), []

    async def handle(_, ctx):
        tasks = [asyncio.create_task(ctx.wait(name, 1)) for name in "abc"]
        [first], rest = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in rest:
            task.cancel()
        winners.append(first.result())
        await ctx.wait("last", 1)

    await bus.publish("in")
    await serve(bus, agent_with(handle))
    for name in order:
        await bus.signal(name, 1, name)
    await serve(bus, agent_with(handle))
    assert [wait.name for wait in await bus.waits()] == ["last"]
    await bus.signal("last", 1)
    await serve(bus, agent_with(handle))
    assert winners == [order[0]] * 2 and await rig.outcomes(bus) == {"done": 1}


async def test_a_handler_is_not_parked_while_a_step_runs(lite):
    bus, log, go = await lite.bus(), [], asyncio.Event()

    async def slow():
        log.append("step")
        await go.wait()

    async def handle(_, ctx):
        await asyncio.gather(ctx.wait("q", 1), ctx.step("slow", slow))

    async with running(bus, agent_with(handle)):
        await bus.publish("in")
        await eventually(bus.waits)
        await lite.outlast(0)
        assert await states(lite, bus) == ["claimed"]
        go.set()
        await parked(lite, bus)
        await bus.signal("q", 1)
        await eventually(lambda: lite.outcomes(bus))
    assert log == ["step"]


async def test_an_invalid_answer_is_discarded_by_a_resume(rig):
    bus, answers = await rig.bus(), []

    async def handle(_, ctx):
        answers.append(await ctx.wait("q", 1, returns=bool))

    await bus.publish("in")
    await bus.signal("q", 1, {"approve": "maybe"})
    await serve(bus, agent_with(handle))
    [incident] = await bus.incidents()
    assert incident.kind == "invalid" and (await bus.signal("q", 1, False)).duplicate
    await bus.resume(incident.id)
    await serve(bus, agent_with(handle))
    assert len(await bus.waits()) == 1 and not (await bus.signal("q", 1, True)).duplicate
    await serve(bus, agent_with(handle))
    assert answers == [True]


async def test_one_yes_cannot_approve_something_else(rig):
    bus, paid = await rig.bus(), []

    async def handle(amount, ctx):
        if await ctx.wait("approval", "order 1", ask={"amount": amount}):
            paid.append(amount)

    await bus.signal("approval", "order 1", True)
    for amount in (10, 9000):
        await bus.publish("in", amount)
        await serve(bus, agent_with(handle))
    [incident] = await bus.incidents()
    assert (incident.kind, paid) == ("diverged", [10])
    await bus.resume(incident.id)
    await serve(bus, agent_with(handle))
    assert paid == [10, 9000]


@pytest.mark.parametrize("how", ["cancel", "end"])
async def test_a_session_that_is_over_drops_its_wait_and_frees_its_key(rig, how):
    bus, done, ender = await rig.bus(), [], Agent("ender")

    async def handle(n, ctx):
        if n == 1:
            ctx_tokens.append(ctx.token)
            await ctx.wait("approval", n)
        done.append(n)

    @ender.on("end")
    async def end(_, ctx):
        ctx.end_session("the customer withdrew")

    ctx_tokens, clerk = [], agent_with(handle, serial=lambda n: "chat")
    first, _ = await bus.publish_many("in", [1, 2])
    await serve(bus, clerk)
    assert await states(rig, bus) == ["parked", "blocked"]
    if how == "cancel":
        await bus.cancel(first.session)
    else:
        await bus.publish("end", cause=ctx_tokens[0])
    await serve(bus, clerk, ender)
    [(reason,)] = await rig.rows(bus, "SELECT reason FROM fiamme.inbox WHERE outcome = 'skipped'")
    assert "wait was dropped: approval (key 1)" in reason
    assert (done, await bus.waits()) == ([2], [])
    assert not (await bus.signal("approval", 1, True)).duplicate


async def test_a_wait_outlasts_retention_and_is_then_pruned(rig):
    bus, answers = await rig.bus(defaults={"retention": "200ms"}), []

    async def handle(_, ctx):
        answers.append(await ctx.wait("q", 1))

    async def outlast_retention():
        await rig.outlast(1.2)
        await prune((await core_of(bus).admin()).ledger, Rules(default=Rule(retention=0.1)))

    await bus.signal("q", 1, "too early")
    await rig.outlast(0.2)
    async with running(bus, agent_with(handle)):
        await bus.publish("in")
        await parked(rig, bus)
    await outlast_retention()
    assert not (await bus.signal("q", 1, "yes")).duplicate
    await serve(bus, agent_with(handle))
    await outlast_retention()
    left = await rig.rows(
        bus, "SELECT name FROM fiamme.waits UNION SELECT id FROM fiamme.questions"
    )
    assert (answers, left) == (["yes"], [])


@pytest.mark.parametrize("park_after", [0.02, 60])
async def test_a_sleep_counts_against_neither_timeout_nor_max_age(lite, park_after):
    bus = await lite.bus(loops={"max_age": "1500ms"})
    listener, seen = lite.listener("out")

    async def handle(_, ctx):
        await ctx.sleep("nap", 2)
        ctx.publish("out", await ctx.step("after", time.time))

    async with running(bus, agent_with(handle, timeout="1s"), listener, park_after=park_after):
        started = time.time()
        await bus.publish("in")
        await eventually(lambda: seen)
    assert seen[0] >= started + 2 and await bus.incidents() == []


async def test_a_staged_signal_leaves_only_with_the_commit(lite):
    bus, answers, manager = await lite.bus(), [], Agent("manager")

    async def handle(_, ctx):
        answers.append(await ctx.wait("q", 1))

    @manager.on("in")
    async def approve(_, ctx):
        ctx.signal("q", 1, ctx.attempt)
        assert ctx.attempt == 2

    await bus.publish("in")
    await serve(bus, agent_with(handle), manager)
    assert answers == [2]


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda ctx: ctx.step("s", lambda: ctx.wait("q", 1)), "inside the step 's'"),
        (lambda ctx: ctx.wait("q", None), "needs a printable key"),
        (lambda ctx: ctx.wait("q", 1, ask="x" * 300_000), "over the limit"),
        (lambda ctx: ctx.sleep("1h", None), "duration"),
    ],
)
async def test_a_mistake_is_refused(lite, use, complaint):
    bus = await lite.bus()

    async def handle(_, ctx):
        with pytest.raises(UsageError, match=complaint):
            await use(ctx)

    await bus.publish("in")
    await serve(bus, agent_with(handle))
    assert await lite.outcomes(bus) == {"done": 1}


async def test_a_handler_that_swallows_its_parking_commits_nothing(lite):
    bus, acted = await lite.bus(), []

    async def handle(_, ctx):
        with contextlib.suppress(BaseException):
            await ctx.wait("q", 1)
        await ctx.effect("pay", acted.append, 1)

    await bus.publish("in")
    await serve(bus, agent_with(handle))
    assert (acted, await states(lite, bus)) == ([], ["parked"])


async def test_the_kit_jumps_over_time_and_crashes_at_waits(nats_binary, tmp_path):
    async def handle(n, ctx):
        (tmp_path / "outside a step").write_text("x")
        await ctx.sleep("cool-off", "1d")
        try:
            ctx.publish("out", await ctx.wait("q", n, timeout="3d"))
        except NoAnswer:
            ctx.publish("out", "timeout")

    async with Harness(agent_with(handle), crash=True) as harness:
        for n in (1, 2):
            await harness.publish("in", n)
        await harness.settle(advance="3d")
        assert len(await harness.bus.waits()) == 2
        await harness.signal("q", 1, "yes")
        await harness.settle()
        assert harness.published("out") == ["yes", "timeout"]
        assert "writes a file" in harness.crash_report().doubled[0]


async def test_a_call_before_a_wait_is_not_made_again_with_a_new_clock(lite):
    bus, (helper, asked) = await lite.bus(), lite.listener("help")

    async def handle(_, ctx):
        await ctx.gather("ask", "help", ["same", time.time()])
        await ctx.wait("q", 1)

    await bus.publish("in")
    await serve(bus, agent_with(handle, "1"), helper)
    await bus.signal("q", 1)
    await serve(bus, agent_with(handle, "2"), helper)
    assert len(asked) == 2 and await lite.outcomes(bus) == {"done": 3}


async def test_a_session_that_is_cancelled_just_before_parking_is_not_parked(lite):
    bus = await lite.bus()

    async def handle(_, ctx):
        await ctx.wait("q", 1)

    async with running(bus, agent_with(handle), park_after=1):
        receipt = await bus.publish("in")
        await eventually(bus.waits)
        await bus.cancel(receipt.session)
        assert await eventually(lambda: lite.outcomes(bus)) == {"skipped": 1}


async def test_callers_that_do_not_fit_in_memory_wait_in_the_ledger(lite, monkeypatch):
    monkeypatch.setattr(queue, "MOST_SUSPENDED_BYTES", 2500)
    monkeypatch.setattr(call_exchange, "LONGEST_PARK", 0.5)
    bus, (helper, asked), waiting = await lite.bus(), lite.listener("help"), set()

    async def handle(text, ctx):
        waiting.add(text)
        try:
            await ctx.call("ask", "help", time.time())
        finally:
            waiting.discard(text)

    async def some_parked():
        return (await states(lite, bus)).count("ready") >= 7 and len(waiting) <= 3

    async with running(bus, agent_with(handle)):
        await bus.publish_many("in", [str(n) * 1000 for n in range(10)])
        await eventually(some_parked)
        await serve(bus, helper, agent_with(handle))
    assert len(asked) == 10 and await lite.outcomes(bus) == {"done": 20}


def callers(answers, **options):
    """`top` calls `middle`, which calls the clerk."""
    agent = Agent("callers")

    @agent.on("top")
    async def top(order, ctx):
        try:
            answers.append(await ctx.call("c", "middle", order, **options))
        except NoAnswer:
            answers.append("late")

    @agent.on("middle")
    async def middle(order, ctx):
        return await ctx.call("c", "in", order)

    return agent


async def approve(order, ctx):
    return await ctx.wait("approval", order)


async def test_a_worker_is_idle_while_callers_wait_for_parked_sub_tasks(rig):
    bus, answers = await rig.bus(), []
    agents = callers(answers), agent_with(approve, serial=lambda order: "one key")
    await bus.publish_many("top", [1, 2])
    for done in range(2):
        await serve(bus, *agents)
        [wait] = await bus.waits()
        assert answers == ["yes"] * done
        await bus.signal("approval", wait.key, "yes")
    await serve(bus, *agents)
    assert answers == ["yes", "yes"]


async def test_a_worker_is_not_idle_before_a_callers_timeout(lite):
    bus, answers = await lite.bus(), []
    await bus.publish("top", 1)
    await serve(bus, callers(answers, timeout=1.5), agent_with(approve))
    assert (answers, await bus.waits()) == (["late"], [])


async def test_the_harness_settles_while_a_sub_task_waits():
    answers = []
    async with Harness(callers(answers), agent_with(approve)) as harness:
        await harness.publish("top", 1)
        await harness.settle()
        assert answers == []
        await harness.signal("approval", 1, "yes")
        await harness.settle()
    assert answers == ["yes"]


async def test_a_wait_that_diverged_is_not_listed_as_open(rig):
    bus = await rig.bus()

    async def handle(amount, ctx):
        await ctx.wait("approval", "order 1", ask=amount)

    sessions = []
    for amount in (10, 9000):
        sessions.append((await bus.publish("in", amount)).session)
        await serve(bus, agent_with(handle))
    assert [(wait.session, wait.ask) for wait in await bus.waits()] == [(sessions[0], 10)]
    assert (await bus.session(sessions[1])).waits == []


async def test_any_text_that_names_no_session_is_unknown(lite):
    bus = await lite.bus()
    await bus.publish("in", 1)
    await serve(bus, agent_with(approve))
    assert [await bus.session(id) for id in ("0" * 32, "no-such-session", "", "\0")] == [None] * 4
