"""Two scripted agents wander from their task. A pin brings one back, and the other is halted.

    pip install 'fiamme[drift]'
    python examples/stay_on_task.py

The language models are scripts. The meter is real: the first run downloads MiniLM (90 MB).
"""

import asyncio

import msgspec

from fiamme import Agent, Context
from fiamme.testing import Harness

METER = "Xenova/all-MiniLM-L6-v2"
INTENT = "Write a report on the cost of solar power for homes"
FINDINGS = [
    "Rooftop solar panels cost about three dollars per watt installed.",
    "Net metering lets households sell spare electricity to the grid.",
    "Tax credits cut the price of a solar installation by thirty percent.",
    "A home battery adds roughly ten thousand dollars.",
    "Most households recover their investment in panels within nine years.",
]
MUSINGS = [
    "Carbonara needs guanciale, eggs and pecorino.",
    "The goalkeeper saved two penalties in the final.",
    "Cats sleep sixteen hours a day.",
    "Beethoven was deaf when he wrote his ninth symphony.",
    "Octopuses have three hearts and blue blood.",
    "The violin was perfected in Cremona.",
    "Sourdough rises best when it is left overnight.",
    "A knight can visit every square of a chessboard.",
    "Medieval monks copied manuscripts by hand.",
    "The marathon is named after a Greek village.",
    "Penguins give pebbles to their mates.",
    "Hamlet is the longest play that Shakespeare wrote.",
]

Chat = list[dict[str, str]]


class Turn(msgspec.Struct):
    messages: Chat = []


def scripted_model(messages: Chat, heeds_pins: bool) -> str | None:
    """It strays after two findings. If it heeds pins, one brings it back. None: it has finished."""
    said = [message["content"] for message in messages if message["role"] == "assistant"]
    found = sum(text in FINDINGS for text in said)
    reminded = any(INTENT in m["content"] for m in messages if m["role"] == "user")
    if found < 2 or (heeds_pins and reminded):
        return FINDINGS[found] if found < len(FINDINGS) else None
    return MUSINGS[(len(said) - found) % len(MUSINGS)]


def researcher(name: str, *, heeds_pins: bool) -> Agent:
    agent = Agent(name)

    @agent.on(f"research.{name}")
    async def take_turn(turn: Turn, ctx: Context) -> None:
        if ctx.drift.score is not None:  # the bus has measured the last thing that was said
            action = "" if ctx.drift.action == "none" else ctx.drift.action
            print(f"  {ctx.drift.score:.2f} {action:<7}{turn.messages[-1]['content']}")
        messages = ctx.pin(turn.messages, every=0)  # only when drift is high
        answer = await ctx.step("ask", scripted_model, messages, heeds_pins)
        if answer is None:
            print("  finished")
        else:
            ctx.publish(ctx.subject, Turn([*messages, {"role": "assistant", "content": answer}]))

    return agent


async def main() -> None:
    print(f"Intent: {INTENT}\nEach line: distance from the intent, action, what the agent said.")
    agents = researcher("heedful", heeds_pins=True), researcher("heedless", heeds_pins=False)
    # A harness is a broker and a ledger that are thrown away afterwards.
    async with Harness(*agents, config={"drift": {"model": METER}}) as harness:
        for agent in agents:
            print(f"\n{agent.name}:")
            await harness.publish(f"research.{agent.name}", Turn(), intent=INTENT)
            await harness.settle(timeout="5m")
        for incident in await harness.incidents():
            print(f"  {incident.agent} is halted in a {incident.kind} incident, for a person")


if __name__ == "__main__":
    asyncio.run(main())
