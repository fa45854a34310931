"""What is particular to the plain client."""

import openai
import pytest

import fiamme
from fiamme.integrations.http import client

from .desk import Desk, settle
from .drivers import TLS, Spec
from .model_server import TOKENS, Reply

pytestmark = pytest.mark.once_only
QUESTION = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def sdk(model):
    return Spec(model.url, "chat").sdk(client(verify=TLS, trust_env=False))


async def test_other_requests_pass_through(sdk, open_bus):
    async def run(_):
        return (await sdk.models.list()).data

    async with open_bus() as bus, bus.running(Desk(run).agent):
        answer, session = await settle(bus)
    assert (answer, session.tokens) == ([], 0)


async def test_a_reader_that_leaves_early_does_not_pay_again(sdk, model, open_bus):
    async def run(_):
        async with await sdk.chat.completions.create(**QUESTION, stream=True) as stream:
            async for chunk in stream:
                if word := chunk.choices[0].delta.content:
                    return word

    desk = Desk(run, failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        _, session = await settle(bus)
    assert (desk.answers, len(model.asked), session.tokens) == (["Hello "] * 2, 1, TOKENS)


async def test_tokens_that_the_provider_does_not_report_are_estimated(sdk, open_bus):
    async def run(_):
        options = {"stream": True, "stream_options": {"include_usage": False}}
        return len(
            [chunk async for chunk in await sdk.chat.completions.create(**QUESTION, **options)]
        )

    async with open_bus() as bus, bus.running(Desk(run).agent):
        _, session = await settle(bus)
    assert 3 <= session.tokens <= 10 and session.cost > 0


@pytest.mark.parametrize("status", [400, 429])
async def test_an_error_before_an_effect_is_replayed_without_a_request(
    status, sdk, model, open_bus
):
    """The SDK retries a 429 itself, and raises a 400."""
    model.script = lambda _: Reply("Hello.", status=status if len(model.asked) == 1 else 200)

    async def run(_):
        try:
            text = (await sdk.chat.completions.create(**QUESTION)).choices[0].message.content
        except openai.BadRequestError as error:
            text = error.body["message"]
        return await fiamme.current().effect("tell", str, text) + text

    desk = Desk(run, failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        await settle(bus)
    expected = (["No.No."] * 2, 1) if status == 400 else (["Hello.Hello."] * 2, 2)
    assert (desk.answers, len(model.asked)) == expected


async def test_calls_inside_a_stored_step_keep_their_answers_to_themselves(sdk, model, open_bus):
    model.script = lambda asked: Reply(f"About {asked.prompt}")

    async def ask(text):
        answer = await sdk.responses.create(model="gpt-4o", input=text)
        return answer.output_text

    async def run(_):
        ctx = fiamme.current()
        inner = await ctx.step("inner", ask, "tea")
        return [inner, await ask("coffee") if ctx.attempt > 1 else None]

    async with open_bus() as bus, bus.running(Desk(run, failures=1).agent):
        assert (await settle(bus))[0] == ["About tea", "About coffee"]
