from opentelemetry import baggage

from fiamme import Agent

desk = Agent("desk")


@desk.on("echo")
async def echo(payload, ctx):
    return payload, ctx.tenant, baggage.get_baggage("user")


@desk.on("refund")
async def refund(payload, ctx):
    approved = await ctx.wait("approval", 1)
    ctx.emit("yes")
    return approved
