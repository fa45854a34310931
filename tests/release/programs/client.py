"""Publishes to the office in every way, and prints what it was told as JSON."""

import asyncio
import json
from dataclasses import dataclass
from datetime import date

from fiamme import Bus, TaskFailed


@dataclass
class Parcel:
    weight: float
    due: date
    tags: list[str]


async def main():
    async with Bus() as bus:
        await bus.publish("tasks.json", {"b": 1.0, "a": [True, None, "Zoë 🔥"]})
        await bus.publish("tasks.typed", Parcel(0.025, date(2026, 3, 1), ["x"]))
        await bus.publish("tasks.text", "Zoë", intent="Ship it, 100%")
        await bus.publish("tasks.bytes", b"\x00\xff")
        await bus.publish("tasks.none")
        await bus.publish("tasks.fresh", 1, dedup=False)
        await bus.publish_many("tasks.città", [1], key=lambda number: f"n° {number}")
        await bus.publish("tasks.hour", 1, period="hour")
        await bus.publish("tasks.day", 1, period="day", key=17)
        await bus.publish("tasks.week", 1, period="week")
        copy = await bus.publish("tasks.json", {"a": [True, None, "Zoë 🔥"], "b": 1})
        told = {"duplicate": copy.duplicate}

        for name in ("order", "stored answer"):
            answer = await bus.request("orders.new", {"item": "tea"}, key="A-17", intent="Sell")
            token = answer.pop("token")
            told[name] = answer
        told["caused"] = await bus.request("asks.context", b"\x01", cause=token)
        told["ended"] = (await bus.request("asks.end", returns=bytes)).hex()
        try:
            await bus.request("asks.refused", key="R-1")
        except TaskFailed as error:
            told["refused"] = [error.kind, len(error.incident)]
        print(json.dumps(told))


asyncio.run(main())
