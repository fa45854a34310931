"""Agents that cause each kind of message on the wire. Both versions run this same file."""

from fiamme import Agent, Context, Reject

clerk, runner = Agent("Front desk"), Agent("runner")


@clerk.on("tasks.*")
async def take(payload, ctx: Context) -> None:
    pass


@clerk.on("orders.new")
async def order(payload: dict, ctx: Context) -> dict:
    ctx.plan.add("pack it")
    price = await ctx.call("price", "errands.price", payload["item"], goal="Find the price")
    ctx.publish("outputs.child", payload)
    ctx.publish("outputs.keyed", "text", key=7)
    ctx.publish("outputs.delayed", b"\x00\xff", delay=0.01, progress="page 2")
    return {"got": payload, "price": price, "intent": ctx.intent, "token": ctx.token}


@runner.on("errands.price")
async def price(item: str, ctx: Context) -> str:
    return f"{ctx.goal}: {item} costs 30"


@clerk.on("asks.context")
async def tell(payload: bytes, ctx: Context) -> list:
    return [payload.hex(), ctx.hop, ctx.intent, ctx.period]


@clerk.on("asks.refused")
async def refuse(payload, ctx: Context) -> None:
    raise Reject("not today")


@clerk.on("asks.end")
async def end(payload, ctx: Context) -> bytes:
    ctx.end_session("all done")
    return b"\xffbye"


@clerk.on("thanks.clerk")
@runner.on("thanks.runner")
async def thank(text: str, ctx: Context) -> None:
    ctx.publish("thanks.clerk" if ctx.agent == "runner" else "thanks.runner", text)
