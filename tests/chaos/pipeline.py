"""The soak's three agents. Each commits one row for each task."""

import asyncio
import secrets

import msgspec

from fiamme import Agent

from .site import RESULTS, record

CONCURRENCY = 32
LATENCY = 0.002


class Task(msgspec.Struct):
    n: int
    text: str = ""


def writer(world):
    """Its step never gives the same text twice, so a mix of two attempts would show."""
    agent = Agent("writer", schema=RESULTS)

    async def ask_model(n) -> str:
        await _call(world, "asked", n)
        return secrets.token_hex(4)

    @agent.on("tasks.new", concurrency=CONCURRENCY)
    async def write(task: Task, ctx):
        text = await ctx.step("write", ask_model, task.n)
        record(ctx, "writer", task.n, text)
        ctx.publish("tasks.written", Task(task.n, text))

    return agent


def poster(world):
    """An effect that can be checked."""
    agent = Agent("poster", schema=RESULTS)

    async def post(n):
        await _call(world, "posted", n)

    @agent.on("tasks.written", concurrency=CONCURRENCY)
    async def publish(task: Task, ctx):
        await ctx.effect("post", post, task.n, check=lambda n: world.has("posted", n))
        record(ctx, "poster", task.n, task.text)
        ctx.publish("tasks.posted", task)

    return agent


def mailer(world):
    """An effect that cannot."""
    agent = Agent("mailer", schema=RESULTS)

    async def mail(n):
        await _call(world, "mailed", n)

    @agent.on("tasks.posted", concurrency=CONCURRENCY)
    async def announce(task: Task, ctx):
        await ctx.effect("mail", mail, task.n)
        record(ctx, "mailer", task.n, task.text)

    return agent


AGENTS = (writer, poster, mailer)


async def _call(world, name, n):
    """A request takes a moment to arrive, and its reply a moment to return."""
    await asyncio.sleep(LATENCY)
    world.add(name, n)
    await asyncio.sleep(LATENCY)
