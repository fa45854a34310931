"""Budgets, limits, turns, debouncing and pausing, with two workers on one ledger."""

import asyncio
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median

import pytest

from fiamme import Agent, Bus, Reject, Retry, SettingsError, TaskFailed, UsageError
from fiamme.agents.worker import queue, watchdog
from fiamme.bus.ledger.writer import Writer
from fiamme.client import core_of
from tests.support import eventually

pytestmark = pytest.mark.once_only


def agent_with(handler, **options):
    agent = Agent("a")
    agent.on("in", **options)(handler)
    return agent


@asynccontextmanager
async def replicas(rig, *agents, **settings):
    first, second = await rig.bus(**settings), await rig.bus(**settings)
    async with first.running(*agents), second.running(*agents):
        yield first


async def done(rig, bus, count):
    async def enough():
        return (await rig.outcomes(bus)).get("done", 0) >= count

    await eventually(enough, 60)


async def leaked(rig, bus):
    return await rig.rows(bus, "SELECT id FROM fiamme.permits")


class Spender:
    def __init__(self, cost, reserve, *, inside=True):
        self.cost, self.reserve, self.inside, self.spent = cost, reserve, inside, 0.0

    async def step(self, ctx, number):
        async def call():
            await asyncio.sleep(0.01)
            self.spent += self.cost
            if self.inside:
                ctx.spend(cost=self.cost)

        await ctx.step(f"call {number}", call, reserve=self.reserve and {"cost": self.reserve})
        if not self.inside:
            ctx.spend(cost=self.cost)

    def agent(self, how, count=100):
        agent = Agent("a")

        @agent.on("in")
        async def handle(_, ctx):
            if how == "sub-tasks":
                await ctx.gather("all", "one", range(count))
            else:
                await asyncio.gather(*(self.step(ctx, number) for number in range(count)))

        @agent.on("one", concurrency=4)
        async def one(number, ctx):
            await self.step(ctx, number)

        return agent


@pytest.mark.parametrize("how", ["steps", "sub-tasks"])
async def test_spending_that_is_reported_after_the_step_keeps_the_budget_too(rig, how):
    spender = Spender(0.2, 0.2, inside=False)
    async with replicas(rig, spender.agent(how), loops={"max_cost": 0.5}) as bus:
        await bus.publish("in")
        [incident] = await eventually(bus.incidents)
    assert spender.spent == pytest.approx(0.4) and await leaked(rig, bus) == []
    assert incident.kind == "budget" and "0.4 of 0.5, and a step reserves 0.2" in incident.reason


async def test_an_estimate_opens_no_incident(lite):
    async def handle(_, ctx):
        await Spender(0.3, None).step(ctx, "large")
        await asyncio.gather(*(Spender(0.01, None).step(ctx, number) for number in range(5)))

    async with replicas(lite, agent_with(handle), loops={"max_cost": 0.5}) as bus:
        await bus.request("in")


def most_in_a_window(uses, seconds):
    return max(sum(n for at, n in uses if start <= at < start + seconds) for start, _ in uses)


@pytest.mark.parametrize(
    ("limit", "each"), [({"rate": "10/500ms"}, 1), ({"tokens": "70/500ms"}, 7)]
)
@pytest.mark.parametrize("kind", ["step", "effect"])
async def test_no_window_holds_more_than_the_limit(rig, limit, each, kind):
    uses = []

    async def call():
        uses.append((time.monotonic(), each))

    async def handle(_, ctx):
        await getattr(ctx, kind)("call", call, limit="api", reserve={"tokens": each})
        assert ctx.attempt == 2  # a replay takes nothing

    async with replicas(rig, agent_with(handle, timeout="5s"), limits={"api": limit}) as bus:
        await bus.publish_many("in", range(30))
        await done(rig, bus, 30)
    assert len(uses) == 30 and most_in_a_window(uses, 0.5) <= 10 * each


async def test_concurrency_holds_and_a_waiting_step_uses_no_slot_or_timeout(rig):
    live, most, go = set(), [0], asyncio.Event()

    async def call(number):
        live.add(number)
        most[0] = max(most[0], len(live))
        await (go.wait() if number < 3 else asyncio.sleep(0.005))
        live.discard(number)

    async def handle(number, ctx):
        if number is not None:
            await ctx.step("call", call, number, limit="api")
        return "unlimited"

    agent = agent_with(handle, concurrency=4)
    async with replicas(rig, agent, limits={"api": {"concurrency": 3}}) as bus:
        await bus.publish_many("in", range(3))
        await eventually(lambda: len(live) == 3)
        await bus.publish_many("in", range(3, 40))
        assert await bus.request("in") == "unlimited"
        go.set()
        await done(rig, bus, 41)
    assert most == [3] and await leaked(rig, bus) == []


async def test_a_large_step_gets_its_turn_and_an_overrun_is_repaid(lite):
    starts = {}

    async def handle(job, ctx):
        async def call():
            starts[job["name"]] = time.monotonic()
            ctx.spend(tokens=job.get("spends", 0))

        await ctx.step("call", call, limit="api", reserve={"tokens": job["tokens"]})

    small = [{"name": number, "tokens": 20} for number in range(8)]
    large = {"name": "large", "tokens": 100, "spends": 300}
    bus = await lite.bus(limits={"api": {"tokens": "100/300ms"}})
    await bus.publish_many("in", [*small[:3], large, *small[3:], {"name": "huge", "tokens": 101}])
    await bus.serve(agent_with(handle), until_idle=True)
    assert list(starts) == [0, 1, 2, "large", 3, 4, 5, 6, 7]
    assert starts[3] - starts["large"] >= 0.6
    assert "can never fit" in (await bus.incidents())[0].reason


async def test_a_429_makes_every_user_of_the_limit_wait(lite):
    starts = []

    async def call(number):
        starts.append(time.monotonic())
        if len(starts) == 1:
            raise Retry(after=0.5, limit="api")

    async def handle(number, ctx):
        await ctx.step("call", call, number, limit="api")

    bus = await lite.bus(limits={"api": {"concurrency": 1}})
    await bus.publish_many("in", range(3))
    await bus.serve(agent_with(handle), until_idle=True)
    assert len(starts) == 4 and starts[1] - starts[0] >= 0.5


async def test_a_cancel_reaches_a_step_that_waits_and_waiting_stops_new_messages(lite, monkeypatch):
    monkeypatch.setattr(queue, "MOST_THROTTLED", 3)
    started = []

    async def handle(number, ctx):
        started.append(number)
        await ctx.step("call", list, limit="api")

    bus = await lite.bus(limits={"api": {"rate": "1/hour"}})
    receipts = await bus.publish_many("in", range(20))
    async with bus.running(agent_with(handle, concurrency=1, fair=True)):
        await eventually(lambda: len(started) == 4)
        await lite.outlast(0)
        assert len(started) == 4
        await bus.cancel(receipts[1].session)
        await eventually(lambda: len(started) == 5)
    assert await lite.outcomes(bus) == {"done": 1, "skipped": 1}


@pytest.mark.parametrize("limit", [None, "api"])
@pytest.mark.parametrize("how", ["fair", "priority"])
async def test_a_quiet_tenant_or_an_urgent_message_goes_next(rig, how, limit):
    order, go = [], asyncio.Event()

    async def call(name):
        order.append(name)
        await go.wait()

    async def handle(name, ctx):
        await ctx.step("call", call, name, limit=limit)

    async def all_seen(count):
        table = "permits" if limit else "work"
        return len(await rig.rows(bus, f"SELECT agent FROM fiamme.{table}")) == count

    options = {"fair": True, "priority": lambda name: "10m" if name == "late" else 0}
    agent = agent_with(handle, concurrency=2 if limit else 1, **{how: options[how]})
    bus = await rig.bus(limits={"api": {"concurrency": 1}})
    async with bus.running(agent):
        await bus.publish_many("in", range(30), tenant="noisy")
        await eventually(lambda: order)
        await eventually(lambda: all_seen(30))
        await bus.publish("in", "late", tenant="quiet")
        await eventually(lambda: all_seen(31))
        go.set()
        await done(rig, bus, 31)
    assert order == [0, "late", *range(1, 30)]


async def test_a_tenants_concurrency_holds_and_its_sub_tasks_still_run(rig):
    live, most, agent = {"a": 0, "b": 0}, {"a": 0, "b": 0}, Agent("a")

    async def work(tenant):
        live[tenant] += 1
        most[tenant] = max(most[tenant], live[tenant])
        await asyncio.sleep(0.03)
        live[tenant] -= 1

    @agent.on("in")
    async def handle(number, ctx):
        await work(ctx.tenant)
        await ctx.call("sub", "sub", number)
        await work(ctx.tenant)

    @agent.on("sub")
    async def sub(_, ctx):
        await work(ctx.tenant)

    tenants = {"*": {"concurrency": 2}, "b": {"concurrency": 1}}
    async with replicas(rig, agent, tenants=tenants) as bus:
        for tenant in "ab":
            await bus.publish_many("in", range(6), tenant=tenant)
        await done(rig, bus, 24)
    assert most == {"a": 2, "b": 1}


async def test_a_resume_gives_a_tenant_a_fresh_allowance(rig):
    async def handle(_, ctx):
        await Spender(8, 8).step(ctx, 0)

    turns = datetime.now(UTC) + timedelta(hours=1)
    settings = {"tenants": {"*": {"max_cost": "20/day"}}, "day_starts": f"{turns:%H:%M:%S}"}
    async with replicas(rig, agent_with(handle), **settings) as bus:
        await bus.publish_many("in", range(4), tenant="spender")
        await bus.request("in", tenant="other")

        async def holds_both():
            return [incident for incident in await bus.incidents() if incident.held == 2]

        [incident] = await eventually(holds_both)
        assert incident.kind == "budget" and "spender has cost 16 of 20" in incident.reason
        await bus.resume(incident.id)
        await done(rig, bus, 5)
        assert len(await bus.incidents(include_settled=True)) == 1


def chat(batches, *, fail=lambda ctx: None, gate=None):
    async def handle(text, ctx):
        batches.append([*ctx.earlier, text])
        if gate:
            await gate.wait()
        fail(ctx)
        return "+".join(batches[-1])

    return agent_with(handle, serial=lambda text: text[0], debounce="300ms")


async def test_a_burst_is_handled_once_and_a_later_message_starts_the_next(rig):
    batches, gate = [], asyncio.Event()

    def fail_once(ctx):
        assert len(batches) > 1

    bus, burst = await rig.bus(), [f"a{number}" for number in range(5)]
    await bus.publish_many("in", burst, key=str)
    async with bus.running(chat(batches, fail=fail_once, gate=gate)):
        await eventually(lambda: batches)
        await bus.publish("in", "a5")
        await eventually(lambda: rig.rows(bus, "SELECT 1 FROM fiamme.work WHERE key IS NULL"))
        asking = asyncio.gather(*(bus.request("in", text, key=text) for text in burst))
        gate.set()
        assert await asking == ["+".join(burst)] * 5
        await done(rig, bus, 6)
    assert batches == [burst, burst, ["a5"]]


async def test_a_key_that_is_never_quiet_waits_five_times_as_long(lite):
    batches, bus = [], await lite.bus()
    async with bus.running(chat(batches)):
        for number in range(90):
            if not batches:
                await bus.publish("in", f"a{number}")
                await asyncio.sleep(0.05)
    assert batches and number > len(batches[0]) > 1


@pytest.mark.parametrize("cancelled", [0, 2])
async def test_a_batch_is_held_as_one_and_a_cancel_removes_one_message(rig, cancelled):
    batches, bus, texts = [], await rig.bus(), ["a0", "a1", "a2"]

    def reject_once(ctx):
        if len(batches) == 1:
            raise Reject("not now")

    receipts = await bus.publish_many("in", texts, key=str)
    await bus.serve(chat(batches, fail=reject_once), until_idle=True)
    [incident] = await bus.incidents()
    assert incident.held == 3
    await bus.cancel(receipts[cancelled].session)
    await bus.resume(incident.id)
    await bus.serve(chat(batches), until_idle=True)
    assert batches == [texts, texts[:cancelled] + texts[cancelled + 1 :]]
    assert await rig.outcomes(bus) == {"done": 2, "skipped": 1}


async def test_a_pause_outlasts_a_restart(rig):
    agent, seen = rig.listener("in", "clerk")
    async with replicas(rig, agent) as bus:
        await bus.request("in", 0)
        await bus.pause("clerk")
        await bus.publish_many("in", [1, 2])
        await rig.outlast(0)
    await bus.serve(agent, until_idle=True)
    assert seen == [0]
    async with bus.running(agent):
        await bus.unpause("clerk")
        await eventually(lambda: len(seen) == 3)
    with pytest.raises(UsageError, match="did you mean clerk"):
        await bus.pause("clerc")


async def refused(ctx, **options):
    await ctx.step("call", list, **options)


async def retried(ctx):
    raise Retry(limit="opnai")


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda ctx: refused(ctx, limit="opnai"), "did you mean .openai"),
        (lambda ctx: refused(ctx, reserve=0.2), "takes a dict"),
        (lambda ctx: refused(ctx, reserve={"cost": float("nan")}), "give a number"),
        (retried, "did you mean .openai"),
    ],
)
async def test_a_mistake_in_a_handler_is_explained(lite, use, complaint):
    async def handle(_, ctx):
        await use(ctx)

    bus = await lite.bus(limits={"openai": {"rate": "1/s"}})
    async with bus.running(agent_with(handle)):
        with pytest.raises(TaskFailed, match=complaint):
            await bus.request("in")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"limits": {"api": {"rate": "fast"}}}, '"20/min"'),
        ({"limits": {"api": {"rat": "60/min"}}}, "did you mean rate"),
        ({"tenants": {"*": {"max_cost": 20}}}, '"20/day"'),
        ({"limits": {"rate": "60/min"}}, "needs a name"),
    ],
)
def test_a_mistake_in_the_settings_is_explained(settings, complaint):
    with pytest.raises(SettingsError, match=complaint):
        Bus(config=settings)


@pytest.mark.parametrize("kind", ["step", "effect"])
@pytest.mark.parametrize("budget", [{}, {"max_cost": 100}], ids=["alone", "with a budget"])
async def test_a_limit_adds_at_most_one_transaction(rig, monkeypatch, kind, budget):
    commits, counts, commit = [], {None: [], "api": []}, Writer.commit

    def counted(writer, requests, *rest):
        commits.append(requests)
        return commit(writer, requests, *rest)

    async def handle(limit, ctx):
        async def call():
            ctx.spend(tokens=20, cost=0.01)

        for number in range(15):
            before = len(commits)
            await getattr(ctx, kind)(f"call {number}", call, limit=limit)
            counts[limit].append(len(commits) - before)

    monkeypatch.setattr(Writer, "commit", counted)
    limits = {"api": {"rate": "100/min", "tokens": "9000/min", "concurrency": 2}}
    bus = await rig.bus(limits=limits, loops=budget)
    async with bus.running(agent_with(handle)):
        for limit in counts:
            await bus.request("in", limit)
    # The median leaves out the heartbeats and chores that fall inside a step.
    assert 1 <= median(counts[None]) <= median(counts["api"]) <= median(counts[None]) + 1


async def test_a_tenants_table_adds_the_subjects_for_tenants_at_the_start(lite):
    bus = await lite.bus(tenants={})
    await bus.serve(lite.listener("in")[0], until_idle=True)
    broker = core_of(bus).broker
    info = await broker.jetstream.stream_info(broker.names.stream("default"))
    assert broker.names.subject("default", ">", v2=True) in info["config"]["subjects"]


async def incident_of(bus):
    [incident] = await eventually(bus.incidents)
    return incident


@pytest.mark.parametrize("where", ["inside a step", "under wait_for"])
async def test_reservations_hold_wherever_the_steps_are(rig, where):
    paid = []

    async def handle(_, ctx):
        async def pay():
            await asyncio.sleep(0.01)
            paid.append(0.2)

        async def one(n):
            step = ctx.step(f"pay {n}", pay, reserve={"cost": 0.2})
            await (step if where == "inside a step" else asyncio.wait_for(step, 60))
            ctx.spend(cost=0.2)

        async def all_of_them():
            await asyncio.gather(*map(one, range(20)))

        await (ctx.step("research", all_of_them) if where == "inside a step" else all_of_them())

    async with replicas(rig, agent_with(handle), loops={"max_cost": 0.5}) as bus:
        await bus.publish("in")
        assert (await incident_of(bus)).kind == "budget"
    assert paid == [0.2, 0.2]


async def test_a_step_does_not_wait_for_what_the_steps_around_it_hold(rig):
    async def outer(_, ctx):
        async def innermost():
            return await ctx.step("c", partial(ctx.call, "sub", "sub"), limit="q", returns=int)

        inner = partial(ctx.step, "b", innermost, limit="r")
        return await ctx.step("a", inner, limit="q", reserve={"cost": 0.3}, returns=int)

    agent = agent_with(outer)

    @agent.on("sub")
    async def sub(_, ctx):
        return await ctx.step("pay", lambda: 7, reserve={"cost": 0.2})

    limits = {name: {"concurrency": 1} for name in "qr"}
    async with replicas(rig, agent, loops={"max_cost": 0.5}, limits=limits) as bus:
        assert await bus.request("in") == 7


@pytest.mark.parametrize(("inner", "paid_in_all"), [(0.0, 2), (0.4, 0)])
async def test_a_step_keeps_its_reservation_while_it_calls(rig, inner, paid_in_all):
    paid = []

    async def outer(_, ctx):
        async def pay(n):
            await ctx.call(f"sub {n}", "sub", n)
            paid.append(n)
            ctx.spend(cost=0.2)

        steps = (ctx.step(f"pay {n}", pay, n, reserve={"cost": 0.2}) for n in range(10))
        await asyncio.gather(*steps)

    agent = agent_with(outer)

    @agent.on("sub")
    async def sub(_, ctx):
        await ctx.step("look", lambda: None, reserve={"cost": inner})

    async with replicas(rig, agent, loops={"max_cost": 0.5}) as bus:
        await bus.publish("in")
        assert (await incident_of(bus)).kind == "budget"
    assert len(paid) == paid_in_all


async def test_queueing_for_a_slot_is_no_work_of_a_steps(lite, monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_SECONDS", 0.05)
    bus = await lite.bus()

    async def handle(n, ctx):
        await ctx.step("ask", partial(ctx.call, "sub", "sub", n), returns=object)
        await asyncio.sleep(0.2)

    agent, everyone = agent_with(handle, concurrency=1, timeout=1, attempts=1), asyncio.Barrier(10)

    @agent.on("sub")
    async def sub(_):
        await everyone.wait()

    async with bus.running(agent):
        assert await asyncio.gather(*(bus.request("in", n) for n in range(10))) == [None] * 10


async def test_a_step_that_hangs_beside_a_waiting_one_times_out(lite):
    async def handle(_, ctx):
        hang = asyncio.Event().wait
        await asyncio.gather(*(ctx.step(str(n), hang, limit="api") for n in range(2)))

    bus = await lite.bus(limits={"api": {"concurrency": 1}})
    async with bus.running(agent_with(handle, timeout="200ms", attempts=1)):
        await bus.publish("in")
        assert "timeout of 200ms" in (await incident_of(bus)).reason


async def test_no_more_attempts_wait_under_a_limit_than_the_cap(lite, monkeypatch):
    monkeypatch.setattr(queue, "MOST_THROTTLED", 20)
    started, ran = [], []

    async def handle(n, ctx):
        async def ask():
            ran.append(len(started) - len(ran))

        started.append(n)
        await ctx.step("ask", ask, limit="api")

    bus = await lite.bus(limits={"api": {"rate": "1/50ms"}}, worker={"grace": "10ms"})
    await bus.publish_many("in", range(100))
    async with bus.running(agent_with(handle, concurrency=16, fair=True)):
        await eventually(lambda: len(ran) > 10 and max(ran) > 16)
    assert max(ran) <= 21


@pytest.mark.parametrize("key", [None, "order"])
async def test_a_batch_that_loses_its_leader_repeats_no_effect(rig, key):
    refunds = []

    async def handle(n, ctx):
        await ctx.effect("refund", refunds.append, [*ctx.earlier, n], key=key)
        await ctx.wait("approval", 1)

    async def states():
        return [(await bus.session(each.session)).state for each in receipts]

    bus, agent = await rig.bus(), agent_with(handle, serial=lambda _: "chat", debounce="50ms")
    receipts = await bus.publish_many("in", [1, 2, 3])
    await bus.serve(agent, until_idle=True)
    assert await states() == ["parked"] * 3
    await bus.cancel(receipts[2].session)
    await bus.serve(agent, until_idle=True)
    assert await states() == ["parked" if key else "held"] * 2 + ["cancelled"]
    assert refunds == [[1, 2, 3]]
    if not key:
        await bus.resume((await incident_of(bus)).id)
        await bus.serve(agent, until_idle=True)
        assert refunds == [[1, 2, 3], [1, 2]]


async def test_steps_that_run_again_do_not_wait_for_each_others_reservation(rig):
    prompts, quick_ended = ["bad"], asyncio.Event()

    async def handle(_, ctx):
        async def ask(name, prompt):
            if name == "slow":
                await quick_ended.wait()
            return prompt

        async def branch(name):
            answer = await ctx.step(name, ask, name, prompts[-1], reserve={"cost": 0.4})
            ctx.spend(cost=0.2)
            quick_ended.set()
            return answer

        if "bad" in await asyncio.gather(branch("slow"), branch("quick")):
            raise Reject("a bad answer")

    bus = await rig.bus(loops={"max_cost": 1.0})
    async with bus.running(agent_with(handle)):
        await bus.publish("in")
        incident = await incident_of(bus)
        prompts.append("good")
        await bus.resume(incident.id)
        await done(rig, bus, 1)


@pytest.mark.parametrize("inside", ["call", "inner step"])
async def test_a_sub_task_waits_for_a_step_that_is_not_waiting_for_it(rig, inside):
    agent, reserved, may_end = Agent("a"), asyncio.Event(), asyncio.Event()

    @agent.on("big")
    async def big(_, ctx):
        async def work():
            if inside == "inner step":
                await ctx.step("inner", int, limit="api")
            else:
                await ctx.call("look up", "lookup")
            reserved.set()
            await may_end.wait()

        await ctx.step("big", work, reserve={"cost": 0.3})

    @agent.on("lookup")
    async def lookup(_):
        return "found"

    @agent.on("other")
    async def other(_, ctx):
        await reserved.wait()
        await ctx.call("sub-task", "small")

    @agent.on("small")
    async def small(_, ctx):
        await ctx.step("small", int, reserve={"cost": 0.3})

    async def marked():
        rows = await rig.rows(bus, "SELECT waiting FROM fiamme.permits ORDER BY granted")
        return [waiting for (waiting,) in rows] == [0, 0]

    budget = {"*": {"max_cost": "0.5/day"}}
    bus = await rig.bus(limits={"api": {"concurrency": 5}}, tenants=budget)
    async with bus.running(agent):
        for subject in ("big", "other"):
            await bus.publish(subject, tenant="acme")
        await eventually(marked)
        may_end.set()
        await done(rig, bus, 3 if inside == "inner step" else 4)
        assert await bus.incidents() == []


async def test_a_sub_task_does_not_wait_for_a_step_whose_call_is_behind_its_key(rig):
    agent, has_key, is_calling = Agent("a"), asyncio.Event(), asyncio.Event()

    @agent.on("big")
    async def big(_, ctx):
        async def work():
            is_calling.set()
            await ctx.call("book", "account")

        await has_key.wait()
        await ctx.step("big", work, reserve={"cost": 0.3})

    @agent.on("other")
    async def other(_, ctx):
        await ctx.call("book", "account")

    @agent.on("account", serial=lambda _: "one")
    async def account(_, ctx):
        has_key.set()
        await is_calling.wait()
        await ctx.step("small", int, reserve={"cost": 0.3})

    bus = await rig.bus(tenants={"*": {"max_cost": "0.5/day"}})
    async with bus.running(agent):
        for subject in ("big", "other"):
            await bus.publish(subject, tenant="acme")
        assert (await incident_of(bus)).kind == "budget"
