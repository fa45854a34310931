"""Notes which version handled each message, and for whom."""

from fiamme import Agent

desk = Agent("desk")


@desk.on(">")
async def note(payload, ctx):
    with open("handled", "a") as file:
        print(payload, getattr(ctx, "tenant", "by the release"), file=file)
    if payload == "first":
        ctx.publish("jobs", "child", delay=0.01)
    return ctx.token
