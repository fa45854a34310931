"""The drift loop on the bus. This embedder knows two topics; tests/bus/meter has the real one."""

import zlib

import pytest

from fiamme import Agent

pytestmark = pytest.mark.once_only

INTENT = "Write a guide to growing tomatoes"


def embed(texts):
    def vector(text):
        topic = (
            0
            if "tomato" in text
            else 1
            if "football" in text
            else 2 + zlib.crc32(text.encode()) % 30
        )
        return [float(axis == topic) for axis in range(32)]

    return [vector(text) for text in texts]


def turn(topic, n):
    return f"Here is part {n} of my notes about {topic}, with several further thoughts on it."


async def test_a_wandering_agent_is_pinned_back(rig):
    bus, agent, actions = await rig.bus(embed=embed), Agent("writer"), []

    @agent.on("write")
    async def write(text: str, ctx):
        actions.append(ctx.drift.action)
        pinned = INTENT in ctx.pin([{"role": "user", "content": text}], every=0)[-1]["content"]
        wandering = ctx.hop > 2 and "pin" not in actions
        assert pinned == (ctx.drift.action != "none")
        if ctx.hop < 25:
            ctx.publish("write", turn("football" if wandering else "tomatoes", ctx.hop))

    await bus.publish("write", turn("tomatoes", "one"), intent=INTENT)
    await bus.serve(agent, until_idle=True)
    assert set(actions) == {"none", "pin"} and actions[-1] == "none" and len(actions) == 26
    assert await rig.rows(bus, "SELECT count(*) FROM fiamme.events WHERE kind = 'drift'") == [(26,)]
    pins = await rig.rows(bus, "SELECT detail FROM fiamme.events WHERE kind = 'pinned'")
    assert pins == [('{"reason":"drift","turn":1}',)] * actions.count("pin")


async def test_only_a_pin_that_was_made_is_recorded(lite):
    bus, agent = await lite.bus(), Agent("writer")

    @agent.on("write")
    async def write(_, ctx):
        chat = []
        for n in range(7):
            chat = ctx.pin([*chat, {"role": "assistant", "content": str(n)}], every=3)

    await bus.publish("write", "with an intent", intent=INTENT)
    await bus.publish("write", "with none")
    await bus.serve(agent, until_idle=True)
    pins = await lite.rows(bus, "SELECT detail FROM fiamme.events ORDER BY seq")
    assert pins == [(f'{{"reason":"routine","turn":{turn}}}',) for turn in (3, 6)]


async def test_a_lost_agent_is_halted_and_resumed_with_a_corrected_intent(rig):
    bus, agent, seen = await rig.bus(embed=embed), Agent("writer"), []

    @agent.on("write")
    async def write(_, ctx):
        seen.append((ctx.drift.action, ctx.intent))
        if ctx.hop < 30:
            ctx.publish("write", turn("football", ctx.hop))

    await bus.publish("write", turn("tomatoes", "one"), intent=INTENT)
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert incident.kind == "drift" and incident.evidence["intent"] == INTENT
    assert incident.evidence["setting"] == "[drift] gain = 0.5"
    assert list(dict.fromkeys(action for action, _ in seen)) == ["none", "pin", "replan"]
    halted_at = len(seen)
    await bus.resume(incident.id, intent="Write about football")
    await bus.serve(agent, until_idle=True)
    assert seen[halted_at:] == [("none", "Write about football")] * (31 - halted_at)


async def test_observe_controls_a_loop_inside_one_handler(rig):
    bus, agent, paid = await rig.bus(), Agent("writer", embed=embed), []

    @agent.on("write")
    async def write(_, ctx):
        for n in range(14):
            text = await ctx.step(f"turn {n}", lambda n: paid.append(n) or turn("football", n), n)
            await ctx.drift.observe(text)

    await bus.publish("write", intent=INTENT)
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert incident.kind == "drift" and len(paid) < 14
    await bus.resume(incident.id)
    await bus.serve(agent, until_idle=True)
    assert paid == list(range(14)) and await rig.outcomes(bus) == {"done": 1}


async def test_observe_mode_halts_nothing_and_no_intent_costs_nothing(lite):
    embedded, agent, scores = [], Agent("writer"), {}
    bus = await lite.bus(
        embed=lambda texts: embedded.append(1) or embed(texts), drift={"mode": "observe"}
    )

    @agent.on("write")
    async def write(_, ctx):
        scores[ctx.intent] = ctx.hop, ctx.drift.score
        if ctx.hop < 20:
            ctx.publish("write", turn("football", ctx.hop))

    await bus.publish("write")
    await bus.serve(agent, until_idle=True)
    assert (scores[None], embedded) == ((20, None), [])
    await bus.publish("write", intent=INTENT)
    await bus.serve(agent, until_idle=True)
    assert scores[INTENT][0] == 20 and scores[INTENT][1] > 0.5
    assert [(i.kind, i.state) for i in await bus.incidents()] == [("drift", "observed")]
