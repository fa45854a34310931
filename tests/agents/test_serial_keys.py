"""What ends the wait of a message behind its `serial` key, and what must not."""

import asyncio

from fiamme import Agent
from tests.support import eventually


def chat(order, release=None):
    agent = Agent("chat")

    @agent.on("turn", serial=lambda n: "chat")
    async def turn(n):
        order.append(n)
        if release and n == 0:
            await release.wait()
            order.append("released")

    return agent


async def states(rig, bus, *expected):
    async def reached():
        rows = await rig.rows(bus, "SELECT state FROM fiamme.work ORDER BY seq")
        return tuple(state for (state,) in rows) == expected

    await eventually(reached)


async def test_a_message_held_on_arrival_keeps_its_place(rig):
    bus = await rig.bus(subjects={"turn": {"hold_above": "2/h"}})
    order, release = [], asyncio.Event()
    async with bus.running(chat(order, release)):
        await bus.publish_many("turn", range(3))
        await states(rig, bus, "claimed", "blocked", "held")
        await bus.resume((await bus.incidents())[0].id)  # while another message has the key
        await bus.publish_many("turn", [3, 4, 5])
        await states(rig, bus, "claimed", "blocked", "blocked", "blocked", "blocked", "held")
        await rig.execute(bus, "DELETE FROM fiamme.admissions")
        await bus.publish("turn", 6)
        release.set()
        await states(rig, bus, "held", "blocked")
        await bus.resume((await bus.incidents())[0].id)
        await states(rig, bus)
    assert order == [0, "released", 1, 2, 3, 4, 5, 6]


async def test_cancelling_skips_a_blocked_message_and_frees_no_other(rig):
    bus, order, release = await rig.bus(), [], asyncio.Event()
    async with bus.running(chat(order, release)):
        receipts = await bus.publish_many("turn", range(3))
        await states(rig, bus, "claimed", "blocked", "blocked")
        await bus.cancel(receipts[1].session)
        await states(rig, bus, "claimed", "blocked")
        release.set()
        await states(rig, bus)
    assert order == [0, "released", 2]
