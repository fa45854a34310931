"""OpenAI's own client in a handler. A retry gets the stored answer.

pip install openai
export OPENAI_API_KEY=...
fiamme run examples/plain_client.py &
fiamme publish tickets.new --text --wait 'Order A-17 came broken. Please refund it.'
"""

from openai import AsyncOpenAI

from fiamme import Agent
from fiamme.integrations.http import client

openai = AsyncOpenAI(http_client=client())
support = Agent("support")


@support.on("tickets.new")
async def settle(ticket: str) -> str:
    return (await openai.responses.create(model="gpt-6.1-sol", input=ticket)).output_text
