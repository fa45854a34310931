"""A Pydantic AI agent as a handler. A retry pays for no model call twice, and repeats no tool.

fiamme run examples/pydantic_ai_agent.py &
fiamme publish tickets.new --text --wait 'Order A-17 came broken. Please refund it.'
"""

from itertools import count

import pydantic_ai
from pydantic import TypeAdapter
from pydantic_ai import ModelResponse, RunContext
from pydantic_ai.models.wrapper import WrapperModel

from fiamme import Agent, Context

MODEL = "test"  # Pydantic AI's TestModel, which calls each tool once. Name a real model here.
RESPONSE = TypeAdapter(ModelResponse)


class Stepped(WrapperModel):
    """Makes each request to the model a step, and counts its tokens."""

    def __init__(self, model, ctx: Context) -> None:
        super().__init__(model)
        self.ctx, self.turns = ctx, count(1)

    async def request(self, *args) -> ModelResponse:
        name = f"model {next(self.turns)}"
        response = await self.ctx.step(name, self.wrapped.request, *args, returns=RESPONSE)
        self.ctx.spend(tokens=response.usage.total_tokens)
        return response


def pay_back(order: str) -> str:
    """Stands in for a payment provider."""
    with open("refunds.txt", "a", encoding="utf-8") as refunds:
        print(order, file=refunds)
    return f"order {order} is refunded"


assistant = pydantic_ai.Agent(deps_type=Context, instructions="Settle the customer's ticket.")


@assistant.tool
async def refund(run: RunContext[Context], order: str) -> str:
    """Refund an order."""
    # The call's id is part of the model's stored response, so a retry sees the same one.
    return await run.deps.effect(f"refund {run.tool_call_id}", pay_back, order)


support = Agent("support")


@support.on("tickets.new")
async def settle(ticket: str, ctx: Context) -> str:
    result = await assistant.run(ticket, model=Stepped(MODEL, ctx), deps=ctx)
    ctx.publish("tickets.settled", result.output)
    return result.output
