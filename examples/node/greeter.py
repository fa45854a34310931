"""The agent that answers ask.js. Start it first: `fiamme run greeter.py`."""

import msgspec

from fiamme import Agent, Context, Reject


class Visitor(msgspec.Struct):
    name: str


greeter = Agent("greeter")


@greeter.on("visitors.greet")
async def greet(visitor: Visitor, ctx: Context) -> dict[str, str]:
    if not visitor.name:
        raise Reject("a visitor needs a name")
    return {"greeting": f"Hello, {visitor.name}!", "session": ctx.session}
