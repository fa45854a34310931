"""The framework examples, on those libraries' test models. Nothing leaves this process."""

import sqlite3
from contextlib import closing
from datetime import datetime
from functools import wraps
from pathlib import Path

import pytest

from fiamme import Agent, TaskFailed

pytestmark = pytest.mark.once_only

TICKET = "Order A-17 came broken."


class Meter:
    """Counts what a model really answered, and fails the requests named in `outages`."""

    def __init__(self):
        self.requests, self.tokens, self.outages = 0, [], ()

    def around(self, ask):
        @wraps(ask)
        async def metered(*args, **options):
            self.requests += 1
            if self.requests in self.outages:
                raise ConnectionError("the model is down")
            response = await ask(*args, **options)
            self.tokens.append(response.usage.total_tokens)
            return response

        return metered


@pytest.fixture
def meter():
    return Meter()


@pytest.fixture(params=["pydantic_ai_agent.py", "openai_agent.py"])
def module(request, example, meter, monkeypatch):
    module = example(request.param)
    if request.param == "openai_agent.py":
        model, method = module.ScriptedModel, "get_response"
    else:
        from pydantic_ai.models.test import TestModel

        model, method = TestModel, "request"
        monkeypatch.setattr("pydantic_ai.models.ALLOW_MODEL_REQUESTS", False)
    monkeypatch.setattr(model, method, meter.around(getattr(model, method)))
    return module


def refunds():
    return len(Path("refunds.txt").read_text().splitlines())


def tokens_counted(namespace):
    with closing(sqlite3.connect("ledger.db")) as db:
        return db.execute(f"SELECT sum(tokens) FROM fiamme_{namespace}__sessions").fetchone()[0]


async def test_retries_repeat_no_model_call_and_no_tool(module, meter, open_bus, namespace):
    """The model fails after the tool has run, and then the handler fails after the whole run."""
    meter.outages = [2]
    agent, answers = Agent("support"), {}

    @agent.on("tickets.new")
    async def unlucky(ticket: str, ctx):
        answers[ctx.attempt] = await module.settle(ticket, ctx)
        if ctx.attempt == 2:
            raise OSError("the disk hiccuped")
        return answers[ctx.attempt]

    async with open_bus() as bus, bus.running(agent):
        answer = await bus.request("tickets.new", TICKET)

    assert "is refunded" in answer
    assert answers == {2: answer, 3: answer}
    assert (meter.requests, len(meter.tokens), refunds()) == (3, 2, 1)
    assert tokens_counted(namespace) == sum(meter.tokens) > 0


async def test_a_tool_whose_outcome_is_unknown_waits_for_a_person(module, meter, open_bus):
    def pay_back(order, pay=module.pay_back):
        pay(order)
        raise TimeoutError("no reply from the bank")

    module.pay_back = pay_back
    async with open_bus() as bus, bus.running(module.support):
        with pytest.raises(TaskFailed, match="in_doubt"):
            await bus.request("tickets.new", TICKET)
    assert (meter.requests, refunds()) == (1, 1)


async def test_the_budget_stops_a_run_and_resume_goes_on_from_there(module, meter, open_bus):
    async with open_bus(loops={"max_tokens": 10}) as bus, bus.running(module.support):
        with pytest.raises(TaskFailed, match="budget"):
            await bus.request("tickets.new", TICKET, key="ticket-1")
        assert meter.requests == 1
        assert not Path("refunds.txt").exists()

        [incident] = await bus.incidents()
        await bus.resume(incident.id)
        assert "is refunded" in await bus.request("tickets.new", TICKET, key="ticket-1")
    assert (meter.requests, refunds()) == (2, 1)


async def test_a_response_that_json_changes_is_the_same_at_every_attempt(example, open_bus):
    """Real providers put a datetime among a response's untyped details."""
    from pydantic_ai import ModelResponse, TextPart
    from pydantic_ai.models import ModelRequestParameters
    from pydantic_ai.models.function import FunctionModel

    stepped, agent, responses = example("pydantic_ai_agent.py").Stepped, Agent("support"), []

    async def respond(*_):
        return ModelResponse([TextPart("Hello")], provider_details={"timestamp": datetime.now()})

    @agent.on("tickets.new")
    async def ask(_, ctx):
        model = stepped(FunctionModel(respond), ctx)
        responses.append(await model.request([], None, ModelRequestParameters()))
        if ctx.attempt == 1:
            raise OSError("the disk hiccuped")

    async with open_bus() as bus, bus.running(agent):
        await bus.request("tickets.new")
    first, replayed = responses
    assert first == replayed
    assert first.text == "Hello"


async def test_a_keyed_effect_happens_once_however_often_the_model_asks(example, open_bus):
    module = example("openai_agent.py")
    calls = [module.function_call("refund", {"order": "A-17"}, call_id=id) for id in "abc"]
    script = [calls[:2], calls[2:], [module.assistant_message("Done")]]

    @module.agents.function_tool
    async def refund(run: module.ToolContext, order: str) -> str:
        return await run.context.effect("refund", module.pay_back, order, key=order)

    module.assistant.tools = [refund]
    module.make_model = lambda: module.ScriptedModel(script)
    async with open_bus() as bus, bus.running(module.support):
        assert await bus.request("tickets.new", TICKET) == "Done"
    assert refunds() == 1
