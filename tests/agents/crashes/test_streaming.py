"""A reader that obeys resets has each text once, whatever happens to the worker."""

import asyncio
import os
import signal

from fiamme import Agent
from tests.agents.test_following import Reader, read
from tests.support import eventually

WORDS = [f"w{n} " for n in range(10)]
TEXTS = ["hello", "outline", "".join(WORDS)]


def poet(world):
    agent = Agent("poet")

    @agent.on("poems")
    async def write(topic: str, ctx) -> str:
        def outline() -> None:
            world.add("outlined", topic)
            ctx.emit("outline")

        async def compose() -> str:
            for word in WORDS[:5]:
                ctx.emit(word)
            await eventually(lambda: world.count("go") or world.count(f"go {os.getpid()}"), 100)
            for word in WORDS[5:]:
                ctx.emit(word)
            return "".join(WORDS)

        ctx.emit("hello")
        await ctx.step("outline", outline)
        return await ctx.step("compose", compose)

    return agent


async def test_kill_in_a_streamed_step(site):
    doomed = await site.start(poet).ready()
    session = (await site.bus.publish("poems", "tea", key="p")).session
    live = Reader(site.bus, session)
    await eventually(lambda: len(live.chunks) == 7)
    before = list(live.chunks)
    doomed.kill()
    site.world.add("go", 1)
    site.start(poet)
    await live.ended()

    assert live.texts == TEXTS
    assert [chunk.part for chunk in live.chunks if chunk.reset] == [before[0].part, before[2].part]
    assert site.world.count("outlined") == 1
    assert await read(site.bus, session) == live.chunks
    for place, chunk in enumerate(live.chunks):
        assert await read(site.bus, session, chunk.cursor) == live.chunks[place + 1 :]
    assert await site.bus.result(session) == TEXTS[2]


async def test_a_step_that_was_stored_just_before_a_kill_has_all_its_chunks(site):
    site.world.add("go", 1)
    doomed = await site.start(poet, die_at="step").ready()
    reader = Reader(site.bus, (await site.bus.publish("poems", "tea")).session)
    assert await doomed.ended() == -signal.SIGKILL
    site.start(poet)
    await reader.ended()

    assert reader.texts == TEXTS
    assert site.world.count("outlined") == 1


async def test_a_worker_that_was_taken_for_dead_adds_nothing(sqlite_site):
    site = sqlite_site
    frozen = await site.start(poet, lease="1s").ready()
    session = (await site.bus.publish("poems", "tea")).session
    live = Reader(site.bus, session)
    await eventually(lambda: len(live.chunks) == 7)
    await site.freeze(frozen)
    site.world.add("go", 1)
    site.start(poet)
    await live.ended()
    frozen.send(signal.SIGCONT)
    await frozen.says("lost its claim")

    assert live.texts == TEXTS
    assert await read(site.bus, session) == live.chunks


async def test_a_stream_outlasts_a_restart_of_the_broker(own_nats, open_site):
    site = await open_site(own_nats.url)
    await site.start(poet).ready()
    reader = Reader(site.bus, (await site.bus.publish("poems", "tea")).session)
    await eventually(lambda: len(reader.chunks) == 7)
    await asyncio.to_thread(own_nats.stop)
    site.world.add("go", 1)
    await asyncio.to_thread(own_nats.start)
    await reader.ended()

    assert reader.texts == TEXTS
