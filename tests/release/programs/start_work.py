"""Brings the shop's work into every state, prints the sessions, and serves until it is killed.

A line on stdin lets the last handler commit.
"""

import asyncio
import contextlib
import json
import sys

import shop

import fiamme

STALLED = {"write", "payment killed", "payment checked", "research", "chat", "close"}
STALLED |= {"stock postponed", "stock failed"}
TASKS = {
    "order": ("orders.new", {"id": 1, "customer": "Zoë"}, {"key": "A-1"}),
    "daily": ("orders.daily", "sales", {"period": "day"}),
    "daily key": ("orders.daily", "costs", {"period": "day", "key": "costs"}),
    "note": ("notes.new", "sweep", {}),
    "article": ("articles.write", "Tea", {"intent": "Sell tea"}),
    "dropped": ("payments.make", "dropped", {}),
    "refused": ("payments.make", "refused", {}),
    "killed": ("payments.make", "killed", {}),
    "checked": ("payments.make", "checked", {}),
    "loop": ("thanks.shop", "Thank you!", {}),
    "gather": ("research.all", ["sun", "wind", "tide"], {}),
    **{f"turn {n}": ("chat.turn", {"chat": 7, "number": n}, {}) for n in range(5)},
    "rejected": ("refunds.new", 30, {}),
    "invalid": ("refunds.new", b"\xff not a number", {}),
    "cancelled": ("refunds.new", -5, {"key": "R-1"}),
    "postponed": ("stock.count", "postponed", {}),
    "failed": ("stock.count", "failed", {}),
    "ended": ("offers.make", "Half price", {}),
    "close": ("shop.close", "now", {}),
}
HELD = ("dropped", "refused", "loop", "rejected", "invalid", "cancelled")


def hang_up():
    shop.act("once doubtful")
    raise ConnectionError("the printer hung up")


async def main():
    async with fiamme.Bus() as bus, bus.running(*shop.AGENTS):
        sessions = {}
        for name, (subject, payload, options) in TASKS.items():
            sessions[name] = (await bus.publish(subject, payload, **options)).session
        await bus.publish("notes.new", "sweep")
        await bus.request("orders.new", {"id": 1, "customer": "Zoë"}, key="A-1")
        while True:
            held = {incident.session for incident in await bus.incidents() if incident.held}
            if held >= {sessions[name] for name in HELD} and shop.stalled >= STALLED:
                break
            await asyncio.sleep(0.02)
        [refusal] = await bus.incidents(sessions["cancelled"])
        await bus.cancel(refusal.id)
        print(json.dumps(sessions), flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        shop.closing_time.set()
        await asyncio.Event().wait()


fiamme.once("launch", lambda: shop.act("once launch"))
fiamme.once("backup", lambda: shop.act("once backup"), period="day")
with contextlib.suppress(ConnectionError):
    fiamme.once("print", hang_up)
asyncio.run(main())
