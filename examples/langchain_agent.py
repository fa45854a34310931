"""A LangChain agent as a handler. A retry repeats no model call and no tool.

pip install langchain langchain-openai
export OPENAI_API_KEY=...
fiamme run examples/langchain_agent.py &
fiamme publish tickets.new --text --wait 'Order A-17 came broken. Please refund it.'
"""

from langchain.agents import create_agent

from fiamme import Agent
from fiamme.integrations.langchain import Durable


def refund(order: str) -> str:
    """Refund an order."""
    print("Refunding", order)
    return f"order {order} is refunded"


assistant = create_agent("openai:gpt-6.1-sol", [refund], middleware=[Durable()])
support = Agent("support")


@support.on("tickets.new")
async def settle(ticket: str) -> str:
    state = await assistant.ainvoke({"messages": [{"role": "user", "content": ticket}]})
    return state["messages"][-1].text
