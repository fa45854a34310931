"""A later attempt takes the recorded path, or says that it cannot."""

import asyncio
import contextlib
import importlib
import sys
import threading

import msgspec
import pytest

from fiamme import Agent, Reject, Retry, TaskFailed, UsageError
from fiamme.agents.attempt import replay
from fiamme.agents.context import effects, steps
from fiamme.agents.version import source_version
from tests.support import eventually

pytestmark = pytest.mark.once_only


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(replay, "GRACE_SECONDS", 0.2)


class Run:
    """One message, handled by one version of an agent after another."""

    def __init__(self, rig, bus):
        self.rig, self.bus, self.log = rig, bus, []

    async def on(self, version, handler, *others, **options):
        """Returns the kinds of the open incidents."""
        agent = Agent("a", version=version)
        agent.on("in", **options)(handler)
        await self.bus.serve(agent, *others, until_idle=True)
        return [incident.kind for incident in await self.bus.incidents()]

    async def until_later(self, version, handler, *others):
        """The handler postpones the message at its end, so that a deploy comes in between."""

        async def postponed(payload, ctx):
            await handler(payload, ctx)
            raise Retry(after="1h")

        assert await self.on(version, postponed, *others) == []
        await self.rig.execute(self.bus, "UPDATE fiamme.work SET due = 0")

    async def resume(self, **options):
        [incident] = await self.bus.incidents()
        await self.bus.resume(incident.id, **options)
        return incident

    def ask(self, prompt: str) -> str:
        self.log.append(prompt)
        return f"answer to {prompt}"

    def act(self, name):
        self.log.append(name)


async def start(rig):
    bus = await rig.bus()
    await bus.publish("in")
    return Run(rig, bus)


@pytest.fixture
async def run(rig):
    return await start(rig)


@pytest.fixture
async def quick(lite):
    return await start(lite)


def asking(run, prompt, *, act=False, results=None):
    async def handle(_, ctx):
        answer = await ctx.step("ask", run.ask, prompt)
        if results is not None:
            results.append(answer)
        if act:
            await ctx.effect("post", run.act, "posted")

    return handle


@pytest.mark.parametrize(
    ("version", "act", "answer"), [("1", False, "old"), ("2", False, "new"), ("2", True, "old")]
)
async def test_other_arguments_run_a_step_again_only_in_new_code_with_no_act_after_it(
    run, version, act, answer
):
    results = []
    await run.until_later("1", asking(run, "old", act=act))
    assert await run.on(version, asking(run, "new", act=act, results=results)) == []
    assert results == [f"answer to {answer}"] and run.log.count("posted") == act
    traced = await run.rig.rows(
        run.bus, "SELECT 1 FROM fiamme.events WHERE kind = 'other_arguments'"
    )
    assert len(traced) == (answer == "old")


async def test_a_resumed_failure_asks_again_with_a_changed_prompt_and_only_once(quick):
    prompts = iter(["bad", "later 1", "later 2", "later 3"])

    async def handle(_, ctx):
        await ctx.step("same", quick.ask, "same")
        await ctx.step("ask", quick.ask, next(prompts))
        raise ValueError

    assert await quick.on("1", handle, attempts=2) == ["failed"]
    await quick.resume()
    assert await quick.on("1", handle, attempts=2) == ["failed"]
    assert quick.log == ["same", "bad", "later 2"]


async def test_an_inserted_step_that_shifts_the_names_diverges(run):
    def turns(*prompts):
        async def handle(_, ctx):
            for number, prompt in enumerate(prompts):
                await ctx.step(f"model {number}", run.ask, prompt)
            await ctx.effect("post", run.act, "posted")

        return handle

    await run.until_later("1", turns("classify"))
    assert await run.on("2", turns("is it safe", "classify")) == ["diverged"]
    assert run.log == ["classify", "posted"]


async def test_a_clock_in_the_prompt_survives_a_deploy_and_later_steps_run(quick):
    async def longer(_, ctx):
        await asking(quick, "at noon", act=True)(_, ctx)
        await ctx.step("more", quick.ask, "more")
        await ctx.effect("mail", quick.act, "mailed")

    await quick.until_later("1", asking(quick, "at dawn", act=True))
    assert await quick.on("2", longer) == []
    assert quick.log == ["at dawn", "posted", "more", "mailed"]


class Old(msgspec.Struct):
    price: int


class New(Old):
    currency: str


@pytest.mark.parametrize(
    ("version", "act", "held"),
    [("1", False, ["failed"]), ("2", False, []), ("2", True, ["diverged"])],
)
async def test_a_result_that_no_longer_decodes(quick, version, act, held):
    def quoting(quote):
        async def handle(_, ctx):
            quick.log.append(await ctx.step("quote", lambda: quote, returns=type(quote)))
            if act:
                await ctx.effect("buy", quick.act, "bought")

        return handle

    await quick.until_later("1", quoting(Old(3)))
    assert await quick.on(version, quoting(New(3, "EUR"))) == held
    if held:
        await quick.resume()
        assert await quick.on(version, quoting(New(3, "EUR"))) == []
    assert quick.log[-1] == New(3, "EUR") and quick.log.count("bought") == act


def refunding(run, *names, key=None):
    async def handle(_, ctx):
        await asyncio.gather(*(ctx.effect(name, run.act, name, key=key) for name in names))

    return handle


@pytest.mark.parametrize("key", [None, "k" * 1000])
async def test_a_renamed_effect_diverges_until_a_person_accepts_it(run, key):
    await run.until_later("1", refunding(run, "mail", "refund", key=key))
    assert await run.on("2", refunding(run, "mail", "pay back", key=key)) == ["diverged"]
    assert sorted(run.log) == ["mail", "refund"]

    evidence = (await run.resume()).evidence
    assert "refund" in evidence["recorded"][1] and "pay back" in evidence["attempted"][1]
    assert await run.on("3", refunding(run, "mail", "pay back", key=key)) == []
    assert run.log[2:] == ["pay back"]


async def test_the_same_code_may_pass_over_an_act_as_in_the_first_release(quick):
    await quick.until_later("1", refunding(quick, "refund"))
    assert await quick.on("1", refunding(quick, "other")) == []
    assert quick.log == ["refund", "other"]


async def test_already_reaches_an_act(quick):
    async def migrated(_, ctx):
        if not await ctx.already("refund"):
            await ctx.effect("pay back", quick.act, "pay back")
        await ctx.effect("mail", quick.act, "mail")

    await quick.until_later("1", refunding(quick, "refund"))
    assert await quick.on("2", migrated) == []
    assert quick.log == ["refund", "mail"]


async def test_an_act_on_a_slower_branch_is_not_passed_over(quick):
    def branches(*first):
        async def handle(_, ctx):
            async def fast():
                for name in first:
                    await ctx.effect(name, quick.act, name)

            async def slow():
                await asyncio.sleep(0.5)
                await ctx.effect("slow", quick.act, "slow")

            await asyncio.gather(fast(), slow())

        return handle

    await quick.until_later("1", branches("a"))
    assert await quick.on("2", branches("a", "b")) == []
    assert quick.log == ["a", "slow", "b"]


async def test_acts_that_did_not_happen_or_lie_inside_a_step_are_not_passed_over(quick):
    def refuse():
        raise ConnectionRefusedError

    def version(last):
        async def handle(_, ctx):
            await ctx.step("outer", lambda: ctx.effect("inner", quick.act, "inner"))
            with contextlib.suppress(OSError):
                await ctx.effect(*last, not_done_on=OSError)

        return handle

    await quick.until_later("1", version(("old", refuse)))
    assert await quick.on("2", version(("new", quick.act, "new"))) == []
    assert quick.log == ["inner", "new"]


@pytest.mark.parametrize(
    ("payloads", "held", "paid"),
    [([2, 1], [], [1, 2]), ([1, 2, 3], [], [1, 2, 3]), ([1, 20], ["diverged"], [1, 2])],
)
async def test_a_changed_payload_of_a_call_diverges(quick, payloads, held, paid):
    payer, seen = quick.rig.listener("pay", "payer")

    def paying(payloads):
        async def handle(_, ctx):
            await ctx.gather("pay", "pay", payloads)

        return handle

    await quick.until_later("1", paying([1, 2]), payer)
    assert await quick.on("2", paying(payloads), payer) == held
    assert sorted(seen) == paid


async def test_forget_drops_a_step_unless_an_act_follows_it(run):
    async def handle(_, ctx):
        await ctx.step("before", run.ask, "before")
        await ctx.effect("post", run.act, "posted")
        await ctx.step("after", run.ask, "after")
        if run.log.count("after") == 1:
            raise Reject("a poor answer")

    assert await run.on("1", handle) == ["failed"]
    with pytest.raises(UsageError, match="effect 'post' was based on"):
        await run.resume(forget=["after", "before"])
    with pytest.raises(UsageError, match="'after', 'before'"):
        await run.resume(forget=["aftr"])
    await run.resume(forget=["after"])
    assert await run.on("1", handle) == []
    assert run.log == ["before", "posted", "after", "after"]


class Declined(Exception):
    def __init__(self, code, *, client=None):
        super().__init__(f"declined with {code}")
        self.code, self.client = code, client


def first_time(run, error):
    async def reserve():
        run.log.append("tried")
        if run.log.count("tried") == 1:
            if error is None:
                await asyncio.Event().wait()
            raise error

    return reserve


@pytest.mark.parametrize("kind", ["step", "effect"])
@pytest.mark.parametrize(
    "error", [Declined(7), Declined(7, client=object()), FileNotFoundError(2, "gone", "f"), None]
)
async def test_a_handler_that_compensated_takes_the_same_branch_again(quick, kind, error):
    options, caught = {"idempotent": True} if kind == "effect" else {}, []

    async def handle(_, ctx):
        try:
            async with asyncio.timeout(0.2):
                await getattr(ctx, kind)("reserve", first_time(quick, error), **options)
        except (Declined, OSError) as failure:
            caught.append((type(failure), str(failure), getattr(failure, "code", None)))
            await ctx.effect("refund", quick.act, "refunded")
        else:
            await ctx.effect("ship", quick.act, "shipped")
        if ctx.attempt < 3:
            raise ConnectionError

    assert await quick.on("1", handle) == []
    assert [entry for entry in quick.log if entry != "tried"] == ["refunded"]
    assert caught == caught[:1] * 3


async def test_a_compensation_that_fails_does_not_undo_the_branch(quick):
    async def mail():
        quick.log.append("mail")
        if quick.log.count("mail") == 1:
            raise Retry(after=0)

    async def handle(_, ctx):
        try:
            await ctx.step("reserve", first_time(quick, Declined(7)))
            quick.log.append("shipped")
        except Declined:
            await ctx.effect("refund", quick.act, "refunded")
            await ctx.step("mail", mail)

    assert await quick.on("1", handle) == []
    assert quick.log == ["tried", "refunded", "mail", "mail"]


@pytest.mark.parametrize("again", [None, Retry(after=0), RuntimeError("wrapped")])
async def test_a_failure_that_is_raised_again_is_tried_again(quick, again):
    async def handle(_, ctx):
        try:
            await ctx.step("reserve", first_time(quick, Declined(7)))
        except Declined:
            await ctx.effect("alert", quick.act, "alerted")
            if again:
                raise again  # noqa: B904
            raise
        await ctx.effect("ship", quick.act, "shipped")

    assert await quick.on("1", handle) == []
    assert quick.log == ["tried", "alerted", "tried", "shipped"]


async def test_code_that_no_longer_catches_the_failure_diverges(quick):
    async def careful(_, ctx):
        try:
            await ctx.step("reserve", first_time(quick, Declined(7)))
        except Declined:
            await ctx.effect("refund", quick.act, "refunded")

    async def careless(_, ctx):
        await ctx.step("reserve", first_time(quick, None))
        quick.log.append("shipped")

    await quick.until_later("1", careful)
    assert await quick.on("2", careless) == ["diverged"]
    await quick.resume()
    assert await quick.on("2", careless) == []
    assert quick.log == ["tried", "refunded", "tried", "shipped"]


@pytest.mark.parametrize("kind", ["step", "effect"])
async def test_results_come_back_in_the_order_in_which_they_finished(run, kind):
    orders, gates = [], {name: asyncio.Event() for name in "abc"}

    async def fetch(name):
        await gates[name].wait()
        return name

    async def handle(_, ctx):
        order, start = [], getattr(ctx, kind)
        tasks = {asyncio.create_task(start(name, fetch, name)) for name in "abc"}
        for name in "cab":
            gates[name].set()
            [done], tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            order.append(done.result())
        orders.append("".join(order))
        assert ctx.attempt == 3

    assert await run.on("1", handle) == []
    assert orders == ["cab"] * 3


async def test_a_removed_parallel_step_does_not_block_the_others(quick):
    def fetching(*names):
        async def handle(_, ctx):
            await asyncio.gather(*(ctx.step(name, asyncio.sleep, 0, name) for name in names))

        return handle

    await quick.until_later("1", fetching("a", "b"))
    assert await quick.on("2", fetching("b"), timeout="100ms") == []


def test_the_default_version_follows_the_projects_source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "prompts_of_a_project.py").write_text("PROMPT = 'a'")
    monkeypatch.setitem(sys.modules, "prompts", importlib.import_module("prompts_of_a_project"))
    before = source_version([])
    monkeypatch.setitem(sys.modules, "a_library", importlib.import_module("tabnanny"))
    assert source_version([]) == before
    (tmp_path / "prompts_of_a_project.py").write_text("PROMPT = 'b'")
    assert source_version([]) != before


@pytest.mark.parametrize(
    ("errors", "starts", "reason"),
    [
        ([Retry(after=0), Retry(after=0)], 4, None),
        ([Retry(after=0), Reject("no such customer")], 1, "Reject: no such customer"),
        ([Retry(after=0), KeyError("inner")], 2, "KeyError: 'inner'"),
        ([SystemExit(3), KeyboardInterrupt()], 2, "RuntimeError: the function raised"),
    ],
)
async def test_an_exception_group_means_what_its_members_mean(quick, errors, starts, reason):
    async def fail(error):
        if len(quick.log) < 4:
            raise error

    async def handle(_, ctx):
        quick.log.append("start")
        async with asyncio.TaskGroup() as group:
            for number, error in enumerate(errors):
                group.create_task(ctx.step(str(number), fail, error))

    await quick.on("1", handle, attempts=2)
    reasons = [incident.reason[: len(reason or "")] for incident in await quick.bus.incidents()]
    assert (len(quick.log), reasons) == (starts, [reason] if reason else [])


async def test_failed_sub_tasks_in_a_group_are_not_retried(quick):
    refuser = Agent("refuser")

    @refuser.on("sub")
    async def refuse(_):
        raise Reject("no")

    async def handle(_, ctx):
        quick.log.append("start")
        calls = (ctx.call(str(number), "sub", number) for number in range(2))
        failures = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(failure, TaskFailed) for failure in failures)
        raise ExceptionGroup("both", failures)

    assert await quick.on("1", handle, refuser) == ["failed", "failed"]
    assert quick.log == ["start"]


@pytest.fixture
def hang():
    released = threading.Event()
    yield released
    released.set()


@pytest.mark.parametrize("attempts", [1, 3])
async def test_a_retry_or_a_resume_gets_past_a_step_that_hangs(quick, hang, monkeypatch, attempts):
    monkeypatch.setattr(steps, "REPORT_THREAD_AFTER", 0)

    def download():
        quick.log.append("call")
        return len(quick.log) == 1 and hang.wait()

    async def handle(_, ctx):
        await ctx.step("download", download)

    agent = Agent("a")
    agent.on("in", timeout="200ms", attempts=attempts)(handle)
    async with quick.bus.running(agent):
        if attempts == 1:
            [failed] = await eventually(lambda: held(quick.bus))
            await quick.bus.resume(failed.id)
        await eventually(lambda: quick.rig.outcomes(quick.bus))
        [report] = await eventually(quick.bus.incidents)
        assert report.kind == "unattended" and "step 'download'" in report.reason
    assert quick.log == ["call", "call"]


async def held(bus):
    return [incident for incident in await bus.incidents() if incident.state == "open"]


@pytest.mark.parametrize("returns", [False, True])
async def test_an_effect_that_hangs_is_in_doubt(run, hang, monkeypatch, returns):
    monkeypatch.setattr(effects, "HUNG_AFTER_SECONDS", 0)

    def pay():
        run.log.append("call")
        return len(run.log) == 1 and hang.wait()

    async def handle(_, ctx):
        await ctx.effect("pay", pay, check=lambda: run.log.append("check"))

    agent = Agent("a")
    agent.on("in", timeout="300ms")(handle)
    async with run.bus.running(agent):
        [doubt] = await eventually(lambda: held(run.bus))
        assert doubt.kind == "in_doubt"
        if returns:
            hang.set()
        else:
            await run.bus.resume(doubt.id, happened=False)
        await eventually(lambda: run.rig.outcomes(run.bus))
    assert run.log == ["call"] * (2 - returns) and await held(run.bus) == []


async def test_a_bus_used_from_another_event_loop_says_so(quick):
    for use in (lambda: quick.bus.publish("in", 1), quick.bus.incidents):
        with pytest.raises(UsageError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, use())
