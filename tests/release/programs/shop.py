"""Agents written against the release. Both versions run this same file.

Every step and effect adds a line to the file `acts`, and every commit adds a row to the table
`commits`. A repeat therefore shows as a double. With SHOP_STALLS set, handlers stop half-way.
"""

import asyncio
import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fiamme import Agent, Context, Reject, Retry

STALLS = "SHOP_STALLS" in os.environ
SCHEMA = "CREATE TABLE IF NOT EXISTS commits (what text)"

shop = Agent("shop", schema=SCHEMA)
helper = Agent("shop helper", schema=SCHEMA)
AGENTS = (shop, helper)

stalled = set()
closing_time = asyncio.Event()


@dataclass
class Draft:
    title: str
    words: int


def act(what: str) -> str:
    with Path("acts").open("a") as file:
        file.write(f"{what}\n")
    return what


def find_act(what: str) -> str | None:
    return what if what in Path("acts").read_text().splitlines() else None


def commit(ctx: Context, what: str) -> None:
    ctx.db.stage("INSERT INTO commits VALUES (:what)", {"what": what})


async def stall(where: str) -> None:
    if STALLS:
        stalled.add(where)
        await asyncio.Event().wait()


@shop.on("orders.new")
async def take_order(order: dict, ctx: Context) -> dict:
    customer = order["customer"]
    welcome = await ctx.effect("welcome", act, f"welcome {customer}", key=customer)
    commit(ctx, f"order {order['id']}")
    ctx.publish("notes.new", f"ship {order['id']}")
    return {"order": order["id"], "welcome": welcome}


@helper.on("notes.*")
async def take_note(text: str, ctx: Context) -> None:
    commit(ctx, f"note {text}")


@shop.on("orders.daily")
async def report(name: str, ctx: Context) -> None:
    commit(ctx, f"report {name}")


@shop.on("articles.write")
async def write(title: str, ctx: Context) -> None:
    def draft() -> Draft:
        ctx.spend(tokens=70, cost=0.5)
        return Draft(act(f"article draft {title}"), 300)

    first = await ctx.step("draft", draft)
    posted = await ctx.effect("post", act, f"article post {title}")
    if STALLS:
        Path("effect key").write_text(ctx.effect_key("post"))
    await stall("write")
    await ctx.step("index", act, f"article index {title}")
    same_key = Path("effect key").read_text() == ctx.effect_key("post")
    commit(ctx, f"article {first!r}, {posted}, {ctx.intent}, attempt {ctx.attempt}, {same_key}")


@shop.on("payments.make")
async def pay(how: str, ctx: Context) -> None:
    async def transfer(what: str) -> str:
        if how != "refused" or not STALLS:
            act(what)
        if STALLS and how in ("dropped", "refused"):
            raise ConnectionError("the bank hung up")
        await stall(what)
        return what

    check = find_act if how == "checked" else None
    result = await ctx.effect("transfer", transfer, f"payment {how}", check=check)
    commit(ctx, f"payment {how}: {result}")


@shop.on("thanks.shop")
@helper.on("thanks.helper")
async def thank(text: str, ctx: Context) -> None:
    commit(ctx, f"thanks {ctx.hop:02}")
    if STALLS:
        ctx.publish("thanks.helper" if ctx.agent == "shop" else "thanks.shop", text)


@shop.on("research.all")
async def research(topics: list[str], ctx: Context) -> None:
    findings = await ctx.gather("look", "research.one", topics, goal="Find the price")
    commit(ctx, f"research all: {', '.join(findings)}")


@helper.on("research.one")
async def look_into(topic: str, ctx: Context) -> str:
    finding = await ctx.step("read", act, f"research {topic}")
    if topic == "wind":
        await stall("research")
    commit(ctx, f"{finding} ({ctx.goal})")
    return finding.upper()


@shop.on("chat.turn", serial=lambda turn: turn["chat"])
async def answer(turn: dict, ctx: Context) -> None:
    if turn["number"] == 1:
        await stall("chat")
    earlier = await ctx.db.fetch(
        "SELECT what FROM commits WHERE what LIKE :like", {"like": "turn%"}
    )
    commit(ctx, f"turn {turn['number']} after {len(earlier)}")


@shop.on("refunds.new")
async def refund(amount: int, ctx: Context) -> None:
    await ctx.step("look up", act, f"refund look-up {ctx.id} {amount}")
    if amount < 0:
        raise Reject("a refund cannot be negative")
    if STALLS:
        raise Reject("the till is empty")
    commit(ctx, f"refund {amount}")


@shop.on("stock.count", attempts=1000)
async def count_stock(how: str, ctx: Context) -> None:
    await ctx.step("count", act, f"stock {how}")
    if STALLS:
        stalled.add(f"stock {how}")
        raise Retry(after=1) if how == "postponed" else ConnectionError("the store hung up")
    commit(ctx, f"stock {how}")


@shop.on("offers.make")
async def offer(text: str, ctx: Context) -> None:
    ctx.publish("offers.remind", text, delay=1)
    ctx.publish("offers.accept", text)


@shop.on("offers.accept")
async def accept(text: str, ctx: Context) -> None:
    commit(ctx, "offer accepted")
    ctx.end_session("accepted")


@shop.on("offers.remind")
async def remind(text: str, ctx: Context) -> None:
    await stall("remind")
    commit(ctx, "offer reminded")


@helper.every("* * * * * *", missed="all")
async def tick(moment: datetime, ctx: Context) -> None:
    commit(ctx, f"tick {moment.timestamp():.0f}")


@shop.on("shop.close")
async def close(text: str, ctx: Context) -> None:
    stalled.add("close")
    await closing_time.wait()
    commit(ctx, "closed")
    ctx.publish("notes.new", "closing now")
    ctx.publish("notes.new", "closing in a second", delay=1)
    ctx.publish("notes.new", "closing tomorrow", delay="24h")
