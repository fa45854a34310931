"""Everything that ends the wait of a handler that has called a sub-task."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

from fiamme import Agent, Bus, NoAnswer, Retry, TaskFailed
from fiamme.agents.attempt import stalls
from fiamme.agents.worker import delivery_check, watchdog
from fiamme.client import core_of
from tests.support import eventually


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(watchdog, "LONGEST_REST", 0.05)
    monkeypatch.setattr(watchdog, "OVERRUN_SECONDS", 0.1)
    monkeypatch.setattr(delivery_check, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(delivery_check, "UNHEARD_SECONDS", 0.2)
    monkeypatch.setattr(stalls, "LONG_WAIT_SECONDS", 0.2)


def caller(results, **options):
    agent = Agent("caller")

    @agent.on("ask", serial=lambda n: "one key")
    async def ask(n, ctx):
        results.append(await ctx.call("c", "sub", n, **options) if n else "no call")

    return agent


def callee(seen=None):
    agent = Agent("callee")

    @agent.on("sub")
    async def sub(n):
        if seen is not None:
            seen.append(n)
        return n * 10

    return agent


async def none_open(bus):
    return not await bus.incidents()


async def test_an_unheard_call_is_announced_once_and_closes_when_an_agent_subscribes(rig):
    bus, results = await rig.bus(), []
    listener, notices = rig.listener("fiamme.incidents.*")
    async with bus.running(caller(results)):
        receipt = await bus.publish("ask", 1)
        [incident] = await eventually(bus.incidents)
    assert (incident.kind, incident.subject) == ("unattended", "sub")
    assert incident.session == receipt.session
    async with bus.running(caller(results), listener):
        await eventually(lambda: notices)
        async with bus.running(callee()):
            await eventually(lambda: results == [10] and none_open(bus))
    assert [each.id for each in await bus.incidents(include_settled=True)] == [incident.id]


async def test_cancelling_ends_a_waiting_caller_and_frees_its_key(rig):
    bus, results = await rig.bus(), []
    async with bus.running(caller(results)):
        first, _ = await bus.publish_many("ask", [1, 0])
        await eventually(bus.incidents)
        await bus.cancel(first.session)
        assert await none_open(bus)
        await eventually(lambda: results == ["no call"])


async def test_ending_reaches_a_waiting_caller_and_lets_its_running_effect_finish(rig):
    bus, agent, posted, stopped = await rig.bus(), Agent("a"), [], asyncio.Event()

    async def post():
        await stopped.wait()
        await asyncio.sleep(0.05)
        posted.append(1)

    async def call(ctx):
        try:
            await ctx.call("c", "nobody")
        finally:
            stopped.set()

    @agent.on("start")
    async def start(_, ctx):
        ctx.publish("wait")
        ctx.publish("end", delay=0.2)

    @agent.on("wait")
    async def wait(_, ctx):
        await asyncio.gather(call(ctx), ctx.effect("post", post))

    @agent.on("end")
    async def end(_, ctx):
        ctx.end_session()

    await bus.publish("start")
    await bus.serve(agent, until_idle=True)
    assert (await rig.outcomes(bus), posted) == ({"done": 2, "skipped": 1}, [1])


async def test_max_age_holds_a_waiting_caller_and_the_message_behind_it(rig):
    bus, results = await rig.bus(agents={"caller": {"max_age": "1s"}}), []

    async def held():
        found = [each for each in await bus.incidents() if each.held]
        return len(found) == 2 and found

    async with bus.running(caller(results)):
        receipts = await bus.publish_many("ask", [1, 0])
        assert {each.evidence["rule"] for each in await eventually(held)} == {"max_age"}
    unlimited = await rig.bus()  # or a slow machine would pass the limit again
    for receipt in reversed(receipts):
        await unlimited.resume(receipt.session)
    await unlimited.serve(caller(results), callee(), until_idle=True)
    assert results == [10, "no call"]


async def test_spending_elsewhere_in_the_session_holds_a_waiting_caller(rig):
    bus, agent = await rig.bus(loops={"max_cost": 1}), Agent("a")

    @agent.on("start")
    async def start(_, ctx):
        ctx.publish("wait")
        ctx.publish("spend", delay=0.2)

    @agent.on("wait")
    async def wait(_, ctx):
        await ctx.call("c", "nobody")

    @agent.on("spend")
    async def spend(_, ctx):
        ctx.spend(cost=2)

    await bus.publish("start")
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert (incident.evidence["rule"], incident.messages[0].subject) == ("max_cost", "wait")


async def test_a_timeout_cancels_only_what_is_unfinished_and_a_replay_times_out_too(rig):
    bus, agent, started, timeouts = await rig.bus(), Agent("a"), [], []

    @agent.on("ask")
    async def ask(_, ctx):
        try:
            await ctx.gather("c", "sub", ["quick", "slow"], timeout=0.5)
        except NoAnswer:
            timeouts.append(ctx.attempt)
        assert ctx.attempt > 1

    @agent.on("sub")
    async def sub(speed, ctx):
        started.append(speed)
        if speed == "slow":
            raise Retry(after="1h")
        ctx.publish("later", delay=0.8)

    listener, later = rig.listener("later")
    await bus.publish("ask")
    await bus.serve(agent, listener, until_idle=True)
    assert (sorted(started), timeouts, later) == (["quick", "slow"], [1, 2], [None])
    assert await rig.outcomes(bus) == {"done": 3, "skipped": 1}


@pytest.mark.parametrize("how", ["resume", "retry", "loop"])
async def test_a_call_that_timed_out_can_be_made_again(rig, how):
    bus, agent, seen, results, timeouts = await rig.bus(), Agent("caller"), [], [], []

    @agent.on("ask")
    async def ask(n, ctx):
        while not results:
            try:
                timeout = "1m" if timeouts else "100ms"
                results.append(await ctx.call("c", "sub", n, timeout=timeout))
            except NoAnswer:
                timeouts.append(1)
                if how == "resume":
                    raise
                if how == "retry":
                    raise Retry(after=0) from None

    async with bus.running(agent):
        await bus.publish("ask", 1)
        [incident] = await eventually(bus.incidents)
        assert incident.kind == ("failed" if how == "resume" else "unattended")
        await bus.resume(incident.id)
        async with bus.running(callee(seen)):
            await eventually(lambda: results)
    assert (results, seen, timeouts) == ([10], [1], [1])


async def test_a_restart_does_not_extend_a_timeout(rig):
    bus = await rig.bus()
    async with bus.running(caller([], timeout="1h")):
        await bus.publish("ask", 1)
        await eventually(bus.incidents)
    [(value,)] = await rig.rows(bus, "SELECT value FROM fiamme.steps WHERE kind = 'timeout'")
    earlier = value.replace(b'"since":1', b'"since":')
    await rig.execute(bus, "UPDATE fiamme.steps SET value = :v WHERE kind = 'timeout'", v=earlier)
    await bus.serve(caller([], timeout="1h"), until_idle=True)
    [incident] = await bus.incidents()
    assert "no answer in 1h" in incident.reason


@pytest.mark.parametrize("loss", ["PURGE", "DELETE"])
async def test_a_call_that_its_stream_lost_is_sent_again(rig, loss):
    bus, results, seen = await rig.bus(), [], []
    broker = core_of(bus).broker
    async with bus.running(caller(results)):
        await bus.publish("ask", 1)
        await eventually(bus.incidents)
        await broker.jetstream.call(f"STREAM.{loss}.{broker.names.stream('default')}")
        async with bus.running(callee(seen)):
            await eventually(lambda: results)
    assert (results, seen) == ([10], [1])


async def test_a_call_is_sent_again_to_a_broker_that_comes_back_empty(own_nats, ledger):
    results = []
    async with Bus(own_nats.url, ledger=ledger) as bus, bus.running(caller(results)):
        await bus.publish("ask", 1)
        await eventually(bus.incidents)
        own_nats.restart_empty()
        async with Bus(own_nats.url, ledger=ledger) as other, other.running(callee()):
            await eventually(lambda: results == [10])


@pytest.mark.parametrize("accounts", [2, 3])
async def test_a_cycle_of_serial_keys_fails_one_call(rig, accounts):
    bus, bank, results, ready = await rig.bus(), Agent("bank"), [], asyncio.Barrier(accounts)

    @bank.on("transfer", serial=lambda n: n)
    async def transfer(n, ctx):
        await ready.wait()
        try:
            results.append(await ctx.call("credit", "credit", (n + 1) % accounts))
        except TaskFailed as error:
            results.append("deadlock" if "deadlock" in str(error) else error)

    @bank.on("credit", serial=lambda n: n)
    async def credit(n):
        return "credited"

    await bus.publish_many("transfer", range(accounts))
    await bus.serve(bank, until_idle=True)
    assert results == ["deadlock"] + ["credited"] * (accounts - 1)


async def test_a_handler_that_swallows_its_timeout_is_reported_and_retried(rig):
    bus, agent, release = await rig.bus(), Agent("a"), asyncio.Event()
    listener, published = rig.listener("out")

    @agent.on("job", timeout=0.05, concurrency=1, serial=lambda _: 1)
    async def job(_, ctx):
        while ctx.attempt == 1 and not release.is_set():
            with suppress(asyncio.CancelledError):
                await release.wait()
        ctx.publish("out", ctx.attempt)
        return ctx.attempt

    async with bus.running(agent, listener):
        try:
            assert await bus.request("job", timeout=20) == 2
            [incident] = await bus.incidents()
            assert (incident.kind, incident.evidence["cause"]) == ("unattended", "overrun")
        finally:
            release.set()
        await eventually(lambda: published and none_open(bus))
    assert published == [2]


@pytest.mark.parametrize("subject", ["timer", "direct"])
async def test_a_message_for_a_removed_handler_is_reported_until_one_subscribes(rig, subject):
    bus, old = await rig.bus(), rig.listener("v1", "a")[0]

    @old.on("timer")
    async def timer(_, ctx):
        ctx.publish("v2", delay=1)
        ctx.publish("v3")  # an ordinary message needs no subscriber

    async with bus.running(old):
        if subject == "timer":
            await bus.request("timer")
    if subject == "direct":
        await bus.publish("v1")
    async with bus.running(rig.listener("other", "a")[0]):
        [incident] = await eventually(bus.incidents)
        assert (incident.kind, incident.subject) == (
            "unattended",
            "v2" if subject == "timer" else "v1",
        )
        async with bus.running(rig.listener(incident.subject)[0]):
            await eventually(lambda: none_open(bus))


@pytest.mark.parametrize("key", ["the same", "another"])
async def test_a_sub_task_fails_at_once_if_its_caller_holds_its_effects_key(rig, key):
    bus, agent, results = await rig.bus(), Agent("payer"), []

    @agent.on("outer")
    async def outer(_, ctx):
        async def ask():
            try:
                results.append(await ctx.call("c", "middle"))
            except TaskFailed as error:
                results.append(str(error))

        await ctx.effect("pay", ctx.step, "s", ask, key="the same")

    @agent.on("middle")
    async def middle(_, ctx):
        return await ctx.call("c", "inner")

    @agent.on("inner")
    async def inner(_, ctx):
        return await ctx.effect("pay", lambda: "paid", key=key)

    async with bus.running(agent):
        await bus.publish("outer")
        [result] = await eventually(lambda: results)
    assert ("paid" if key == "another" else "is running in a caller") in result


async def open_kinds(bus):
    return [incident.kind for incident in await bus.incidents()]


async def test_a_step_that_keeps_a_limit_from_its_own_sub_task_is_reported(rig):
    bus, agent = await rig.bus(limits={"llm": {"concurrency": 1}}), Agent("a")

    @agent.on("outer")
    async def outer(_, ctx):
        await ctx.step("ask", partial(ctx.call, "c", "inner", 1), limit="llm", returns=int)

    @agent.on("inner")
    async def inner(_, ctx):
        return await ctx.step("ask", lambda: 1, limit="llm")

    async with bus.running(agent):
        receipt = await bus.publish("outer")
        [incident] = await eventually(bus.incidents)
        assert (incident.kind, incident.evidence["cause"]) == ("unattended", "long_wait")
        assert "'llm'" in incident.reason
        await bus.cancel(receipt.session)
        await eventually(lambda: none_open(bus))


async def test_a_long_wait_for_an_effects_key_is_reported_until_it_ends(rig):
    bus, agent, go = await rig.bus(), Agent("a"), asyncio.Event()

    @agent.on("job")
    async def job(_, ctx):
        await ctx.effect("provision", go.wait, key="acme")

    async with bus.running(agent):
        await bus.publish_many("job", [1, 2])
        try:
            assert await eventually(lambda: open_kinds(bus)) == ["unattended"]
        finally:
            go.set()
        await eventually(lambda: none_open(bus))


async def test_an_effect_that_ignores_its_cancellation_is_in_doubt_until_it_ends(rig):
    bus, agent, go, calls = await rig.bus(), Agent("a"), asyncio.Event(), []

    async def stubborn():
        calls.append(1)
        while not go.is_set():
            with suppress(asyncio.CancelledError):
                await go.wait()
        return "paid"

    @agent.on("job", timeout="50ms")
    async def job(_, ctx):
        return await ctx.effect("pay", stubborn)

    async def in_doubt():
        return "in_doubt" in await open_kinds(bus)

    async with bus.running(agent):
        receipt = await bus.publish("job", key=1)
        try:
            await eventually(in_doubt)
        finally:
            go.set()
        await eventually(lambda: none_open(bus))
        assert (await bus.result(receipt.session), calls) == ("paid", [1])
