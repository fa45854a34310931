import asyncio
import sys
from pathlib import Path

import pytest

from fiamme import Agent
from fiamme.testing import crash_test, watch


def serving(handler):
    agent = Agent("clerk")
    agent.on("task")(handler)
    return agent


@pytest.fixture
def crashed(harness):
    async def run(handler, tasks=("a",), **options):
        async with harness(serving(handler), crash=True, **options) as kit:
            for task in tasks:
                await kit.publish("task", task)
            await kit.settle()
            return kit.crash_report(), kit

    return run


@pytest.mark.parametrize("spare_steps", [False, True])
async def test_a_protected_handler_is_clean(crashed, spare_steps):
    asked, blog = [], []

    async def handler(title: str, ctx):
        await ctx.step("ask", asked.append, title)
        await ctx.effect("post", watch(blog.append), title, check=lambda title: title in blog)
        ctx.publish("posted", title)

    report, kit = await crashed(handler, ["a", "b"], spare_steps=spare_steps)
    report.assert_clean()
    assert sorted(blog) == sorted(kit.published("posted")) == ["a", "b"]
    assert (report.crashes, len(asked)) == ((10, 2) if spare_steps else (12, 4))
    assert sys.getprofile() is None


async def test_unprotected_writes_are_named_with_their_lines(crashed):
    sent, seen = [], []

    @watch
    async def send_email(text):
        sent.append(text)

    async def handler(text: str, ctx):
        await send_email(text)
        Path("log.txt").write_text(text)
        Path("log.txt").read_text()
        seen.append(text)

    report, _ = await crashed(handler)
    assert sent == ["a", "a"]
    email, file = report.doubled
    assert "send_email, in 2 attempts" in email and "await send_email(text)" in email
    assert "clerk on task writes a file" in file and "test_crash_mode.py:" in file
    assert [finding.rpartition(": ")[2] for finding in report.repeated] == [
        'Path("log.txt").read_text()',
        "seen.append(text)",
    ]
    with pytest.raises(AssertionError, match=r"(?s)After 1 crash: 2 doubled.*ctx\.effect"):
        report.assert_clean()


async def test_a_write_inside_a_step_is_caught(crashed):
    async def handler(text: str, ctx):
        await ctx.step("notify", watch([].append), text)

    [finding] = (await crashed(handler))[0].doubled
    assert "inside the step 'notify'" in finding


async def test_an_unchecked_effect_is_in_doubt_and_what_follows_is_crashed_too(crashed):
    acts = []

    async def handler(text: str, ctx):
        await ctx.effect("pay", acts.append, "pay")
        await ctx.effect("ship", acts.append, "ship", key=text)
        ctx.publish("done")

    report, kit = await crashed(handler)
    assert (acts, len(kit.published("done"))) == (["pay", "ship"], 1)
    assert ["'pay'" in report.in_doubt[0], "'ship'" in report.in_doubt[1]] == [True, True]
    assert not report.clean
    report.assert_clean(allow_doubt=True)


async def test_a_blind_check_doubles_and_an_idempotent_effect_may_repeat(crashed):
    async def handler(text: str, ctx):
        await ctx.effect("post", [].append, text, check=lambda _: False)
        await ctx.effect("put", set().add, text, idempotent=True)

    report, _ = await crashed(handler)
    [finding] = report.doubled
    assert "'post' ran 2 times, because its check did not find it" in finding
    assert any("'put', which is marked idempotent" in each for each in report.repeated)


async def test_concurrent_steps_and_endless_new_ones_come_to_an_end(crashed, monkeypatch):
    monkeypatch.setattr("fiamme.testing.crashes.MOST_CRASHES", 20)
    names = iter(range(10_000))

    async def handler(text: str, ctx):
        await asyncio.gather(*(ctx.step(name, str.upper, name) for name in "abc"))
        await ctx.step(f"fresh-{next(names)}", str.upper, text)
        ctx.publish("done")

    report, kit = await crashed(handler)
    assert (report.crashes, len(kit.published("done"))) == (21, 1)


async def test_a_run_that_crashed_nothing_is_not_clean(crashed):
    async def handler(text: str): ...

    report, _ = await crashed(handler, tasks=())
    with pytest.raises(AssertionError, match="No handler ran"):
        report.assert_clean()


@pytest.mark.parametrize("fault", [None, "unprotected", "credulous check"])
async def test_crash_test_compares_with_a_clean_run(nats_binary, fault):
    blog = []

    async def handler(title: str, ctx):
        if fault == "unprotected":
            blog.append(title)
        else:
            await ctx.effect("post", blog.append, title, check=lambda t: fault or t in blog)

    async def scenario(kit):
        blog.clear()
        await kit.publish("task", "a")
        await kit.settle()
        return blog

    report = await crash_test(scenario, serving(handler))
    assert report.clean == (fault is None)
    if fault:
        crashed = ["a", "a"] if fault == "unprotected" else []
        assert f"clean:   ['a']\n      crashed: {crashed}" in str(report)


async def test_each_text_is_emitted_once_through_every_crash(fiamme_harness):
    poet = Agent("poet")

    @poet.on("poems")
    async def write(_, ctx):
        await ctx.step("first", ctx.emit, "An ")
        await ctx.effect("second", ctx.emit, "ode ")
        ctx.emit("to tea")

    async with fiamme_harness(poet, crash=True) as harness:
        receipt = await harness.publish("poems")
        await harness.settle()
        assert await harness.emitted(receipt.session) == ["An ", "ode ", "to tea"]
        assert any([chunk.reset async for chunk in harness.bus.stream(receipt.session)])
