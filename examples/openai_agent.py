"""An OpenAI Agents SDK agent as a handler. A retry repeats no model call and no tool.

fiamme run examples/openai_agent.py &
fiamme publish tickets.new --text --wait 'Order A-17 came broken. Please refund it.'
"""

from functools import partial
from itertools import count

import agents
from agents import ModelResponse
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from agents.tool_context import ToolContext

from fiamme import Agent, Context

agents.set_tracing_disabled(True)  # or the SDK uploads its traces to OpenAI


def make_model() -> agents.Model:
    """The SDK's test model. For a real one, return `agents.OpenAIProvider().get_model(name)`."""

    def respond(call) -> ModelStep:
        if result := call.input[-1].get("output"):
            output = assistant_message(f"We are sorry: {result}.")
        else:
            output = function_call("refund", {"order": "A-17"}, call_id="call-1")
        return ModelStep([output], agents.Usage(requests=1, total_tokens=60))

    return ScriptedModel([ModelStep(responder=respond)] * 2)


class Stepped(agents.Model):
    """Makes each request to the model a step, and counts its tokens."""

    def __init__(self, model: agents.Model, ctx: Context) -> None:
        self.model, self.ctx, self.turns = model, ctx, count(1)

    async def get_response(self, *args, **options) -> ModelResponse:
        ask = partial(self.model.get_response, *args, **options)
        response = await self.ctx.step(f"model {next(self.turns)}", ask, returns=ModelResponse)
        self.ctx.spend(tokens=response.usage.total_tokens)
        return response

    def stream_response(self, *args, **options):
        raise NotImplementedError("a step stores a whole response; use Runner.run")


def pay_back(order: str) -> str:
    """Stands in for a payment provider."""
    with open("refunds.txt", "a", encoding="utf-8") as refunds:
        print(order, file=refunds)
    return f"order {order} is refunded"


@agents.function_tool
async def refund(run: ToolContext[Context], order: str) -> str:
    """Refund an order."""
    # The call's id is part of the model's stored response, so a retry sees the same one.
    return await run.context.effect(f"refund {run.tool_call_id}", pay_back, order)


assistant = agents.Agent("assistant", instructions="Settle the customer's ticket.", tools=[refund])
support = Agent("support")


@support.on("tickets.new")
async def settle(ticket: str, ctx: Context) -> str:
    stepped = assistant.clone(model=Stepped(make_model(), ctx))
    result = await agents.Runner.run(stepped, ticket, context=ctx)
    ctx.publish("tickets.settled", result.final_output)
    return result.final_output
