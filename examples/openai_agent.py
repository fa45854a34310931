"""An OpenAI Agents SDK agent as a handler. A retry repeats no model call and no tool.

pip install openai-agents
export OPENAI_API_KEY=...
fiamme run examples/openai_agent.py &
fiamme publish tickets.new --text --wait 'Order A-17 came broken. Please refund it.'
"""

import agents

from fiamme import Agent
from fiamme.integrations.openai_agents import durable

agents.set_tracing_disabled(True)  # or the SDK uploads its traces to OpenAI


@agents.function_tool
def refund(order: str) -> str:
    """Refund an order."""
    print("Refunding", order)
    return f"order {order} is refunded"


assistant = durable(agents.Agent("assistant", model="gpt-6.1-sol", tools=[refund]))
support = Agent("support")


@support.on("tickets.new")
async def settle(ticket: str) -> str:
    return (await agents.Runner.run(assistant, ticket)).final_output
