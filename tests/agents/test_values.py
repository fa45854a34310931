"""Values and annotations as people write them, through a real broker and ledger."""

from __future__ import annotations

import fractions
import functools
from collections import defaultdict
from typing import TYPE_CHECKING

import pytest
from pydantic import BaseModel

from fiamme import Agent, Retry, UsageError, once
from fiamme.testing import Harness
from tests.protocols.codec import test_round_trips as samples
from tests.protocols.codec.test_round_trips import MEETING, TOOL, Chat, Line, exactly

if TYPE_CHECKING:
    from tests.protocols.codec.test_round_trips import Dog

CHAT = Chat(lines=[Line(text="hello"), TOOL])
COMPLETION = {
    "id": "1",
    "object": "chat.completion",
    "model": "m",
    "provider": {"name": "local"},
    "choices": [
        {
            "index": 0,
            "finish_reason": "eos",  # neither this nor a missing `created` passes the SDK's model
            "message": {"role": "assistant", "content": '{"text": "hi"}'},
        }
    ],
}


async def on_both_attempts(work):
    """Run `work(ctx)` in a handler and in its replay, and return what each got."""
    agent, seen = Agent("clerk"), []

    @agent.on("go")
    async def handle(_, ctx):
        seen.append(await work(ctx))
        if len(seen) == 1:
            raise Retry(after=0.01)

    async with Harness(agent) as harness:
        await harness.request("go")
    return seen


async def test_payloads_calls_and_answers_arrive_as_sent():
    agent, seen = Agent("clerk"), []

    @agent.on("outer")
    async def outer(chat: Chat, ctx):
        seen.extend([chat, await ctx.call("ask", "inner", chat, returns=Chat)])
        if len(seen) == 2:
            raise Retry(after=0.01)
        ctx.publish("later", chat)
        return seen[-1]

    @agent.on("inner")
    async def inner(chat: Chat):
        return chat

    async with Harness(agent) as harness:
        for _ in range(2):  # the repeat gets the stored answer
            seen.append(await harness.request("outer", CHAT, key="k", returns=Chat))
        await harness.settle()
        seen += harness.published("later", returns=Chat)
    assert list(map(exactly, seen)) == [exactly(CHAT)] * 7


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


async def test_steps_and_effects_give_every_attempt_the_same(tmp_path):
    class Score(BaseModel):
        value: int

    def local_class() -> Score:
        return Score(value=1)

    def for_type_checkers() -> Dog:
        return samples.Dog("Rex")

    def as_sdks_annotate(*, stream) -> Chat | fractions.Fraction:
        return CHAT

    def groups() -> dict:
        return defaultdict(list, at=[MEETING], charge=AttributeDict(id=1))

    functions = [local_class, for_type_checkers, functools.partial(as_sdks_annotate, stream=False)]
    functions.append(groups)

    async def work(ctx):
        ways = (ctx.step, ctx.effect)
        return [await run(str(n), each) for run in ways for n, each in enumerate(functions)]

    expected = [each() for each in functions] * 2
    assert exactly(await on_both_attempts(work)) == exactly([expected] * 2)
    ledger = tmp_path / "ledger.db"
    twice = [once(str(n), f, ledger=ledger) for _ in range(2) for n, f in enumerate(functions)]
    assert exactly(twice) == exactly(expected)


async def test_a_bad_annotation_is_refused_before_the_step_runs():
    paid = []

    def half() -> fractions.Fraction | None:
        paid.append(1)

    async def work(ctx):
        with pytest.raises(UsageError, match=r"'half' did not run.*Fraction.*returns="):
            await ctx.step("half", half)

    await on_both_attempts(work)
    assert not paid


@pytest.mark.parametrize("method", ["create", "parse"])
async def test_a_model_sdks_method_is_a_step(method):
    import httpx2
    import openai

    requests = []

    def respond(request):
        requests.append(request)
        return httpx2.Response(200, json=COMPLETION, headers={"x-request-id": "r"})

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(respond))
    async with openai.AsyncOpenAI(api_key="k", base_url="http://127.0.0.1", http_client=http) as ai:
        options = {"response_format": Line} if method == "parse" else {}
        call = getattr(ai.chat.completions, method)
        ask = functools.partial(call, model="m", messages=[], **options)
        first, replayed = await on_both_attempts(lambda ctx: ctx.step("ask", ask))
    assert len(requests) == 1
    assert exactly(first) == exactly(replayed)
    assert first.choices[0].finish_reason == "eos"
    assert first.provider == COMPLETION["provider"]
    if method == "parse":
        assert first.choices[0].message.parsed == Line(text="hi")


def appends(function):
    @functools.wraps(function)
    async def wrapper(payload, ctx):
        return await function(payload, ctx, store="store")

    return wrapper


def prepends(function):
    @functools.wraps(function)
    async def wrapper(*args):
        return await function("store", *args)

    return wrapper


def stays_sync(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs, store="store")

    return wrapper


async def test_decorators_may_supply_arguments():
    agent = Agent("clerk")

    @agent.on("a")
    @appends
    async def a(line: Line, ctx, store):
        return [line.text, store]

    @agent.on("b")
    @prepends
    async def b(store, line: Line, ctx):
        return [line.text, store]

    @agent.on("c")
    @stays_sync
    async def c(line: Line, *, store):
        return [line.text, store]

    async with Harness(agent) as harness:
        for subject in "abc":
            assert await harness.request(subject, Line(text="hi")) == ["hi", "store"]
