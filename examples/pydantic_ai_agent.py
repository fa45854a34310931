"""A Pydantic AI agent as a handler. A retry repeats no model call and no tool.

pip install 'pydantic-ai-slim[openai]'
export OPENAI_API_KEY=...
fiamme run examples/pydantic_ai_agent.py &
fiamme publish tickets.new --text --wait 'Order A-17 came broken. Please refund it.'
"""

import pydantic_ai

from fiamme import Agent
from fiamme.integrations.pydantic_ai import Durable


def refund(order: str) -> str:
    """Refund an order."""
    print("Refunding", order)
    return f"order {order} is refunded"


assistant = pydantic_ai.Agent("openai:gpt-6.1-sol", tools=[refund], capabilities=[Durable()])
support = Agent("support")


@support.on("tickets.new")
async def settle(ticket: str) -> str:
    return (await assistant.run(ticket)).output
