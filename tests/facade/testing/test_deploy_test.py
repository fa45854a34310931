"""`deploy_test` tells safe deploys from those that repeat, hold or strand work."""

import msgspec
import pytest

from fiamme import Agent, UsageError
from fiamme.agents.attempt import replay
from fiamme.testing import deploy_test, watch

pytestmark = [pytest.mark.usefixtures("nats_binary"), pytest.mark.once_only]


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(replay, "GRACE_SECONDS", 0.05)


def agent(handler, subject="in", name="shop", **options):
    made = Agent(name, **options)
    made.on(subject)(handler)
    return made


async def one_order(harness):
    await harness.publish("in", "teapot")
    await harness.settle()


def answering(prompt):
    async def handle(order: str, ctx):
        text = await ctx.step("draft", str, prompt)
        await ctx.effect("mail", len, text)
        return text

    return agent(handle)


async def test_a_changed_prompt_is_safe_and_the_new_code_finishes_the_request():
    answers = []

    async def scenario(harness):
        answers.append(await harness.request("in", "teapot"))

    report = await deploy_test(scenario, answering("old"), answering("new"))

    report.assert_clean()
    assert report.deploys == 4 and answers == ["old", "new", "new", "old", "old", "old"]
    assert report.repeated == (
        "shop on in: the step 'draft'\nwhen stopped at: shop on in, after the step 'draft'",
    )


async def test_a_field_added_to_a_calls_payload_diverges():
    def caller(payload):
        async def handle(order: str, ctx):
            await ctx.call("refund", "pay", payload)

        async def pay(request, ctx):
            await ctx.effect("pay", len, request)

        return [agent(handle), agent(pay, "pay", "bank")]

    report = await deploy_test(one_order, caller({"a": 1}), caller({"a": 1, "b": 2}))

    assert not report and not report.doubled
    with pytest.raises(AssertionError, match="call 'refund' has another payload"):
        report.assert_clean()


async def test_a_renamed_keyed_effect_doubles_for_a_later_message():
    def refunding(name):
        async def handle(order: str, ctx):
            await ctx.effect(name, len, order, key=order)

        return agent(handle)

    async def scenario(harness):
        for _ in range(2):
            await harness.publish("in", "teapot", dedup=False)
            await harness.settle()

    report = await deploy_test(scenario, refunding("refund"), refunding("pay back"))

    [doubled] = report.doubled
    assert "'refund' of shop, 'pay back' of shop" in doubled and "and at 2 more" in doubled


async def test_a_write_that_moves_from_a_step_to_an_effect_doubles():
    send = watch(lambda text: None)

    def sending(kind):
        async def handle(order: str, ctx):
            await getattr(ctx, kind)("send", send, order)

        return agent(handle)

    report = await deploy_test(one_order, sending("step"), sending("effect"))

    assert len(report.doubled) == 1 and "<lambda> more often" in report.doubled[0]


async def test_an_old_payload_that_the_new_code_refuses_and_a_removed_handler_show():
    def pipeline(subject, **fields):
        kind = msgspec.defstruct("Parcel", [(name, int) for name in fields])

        async def pack(order: str, ctx):
            ctx.publish(subject, kind(**fields))

        async def ship(parcel: kind):
            pass

        return [agent(pack), agent(ship, subject, "courier")]

    old = pipeline("packed", grams=1)
    assert "invalid incident" in str(await deploy_test(one_order, old, pipeline("packed", kilos=1)))
    assert "courier on packed is left" in str(await deploy_test(one_order, old, old[:1]))


async def test_a_wait_that_the_old_code_opened_is_answered_in_the_new():
    def approving(text):
        async def handle(order: str, ctx):
            await ctx.wait("approval", order)
            ctx.publish("out", text)

        return agent(handle)

    async def scenario(harness):
        await one_order(harness)
        await harness.signal("approval", "teapot", True)
        await harness.settle()
        sent.extend(harness.published("out"))

    sent = []
    (await deploy_test(scenario, approving("old"), approving("new"))).assert_clean()
    assert sent == ["old", "new", "new", "new", "new", "old"]


async def test_a_scenario_that_reaches_no_handler_is_not_clean():
    async def handle(order: str):
        pass

    assert "No handler ran" in str(await deploy_test(one_order, *[agent(handle, "other")] * 2))
    with pytest.raises(UsageError, match="the old agents and the new"):
        await deploy_test(one_order, handle, handle)
