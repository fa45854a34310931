"""The soak's three agents. Each commits one row for each task.

A worker runs the release that was the latest at its start. Each release changes every handler.
"""

import asyncio
import secrets

import msgspec

from fiamme import Agent, Retry

from .site import RESULTS, record

CONCURRENCY = 32
LATENCY = 0.002
MENDED = "mended"
"""The release that an operator deploys last, for the mailer's `diverged` messages."""


class Task(msgspec.Struct):
    n: int
    text: str = ""
    lingers: bool = False
    """Each handler postpones it once, so that a deploy finds it half done."""


class Draft(msgspec.Struct):
    text: str


def writer(world):
    """Its step never gives the same text twice, so a mix of two attempts would show.

    A release changes the step's prompt and the type of its result.
    """
    agent, release = _agent("writer", world)
    returns = Draft if release % 2 else str

    async def ask_model(n, prompt):
        await _call(world, "asked", n)
        return returns(secrets.token_hex(4))

    @agent.on("tasks.new", concurrency=CONCURRENCY)
    async def write(task: Task, ctx):
        draft = await ctx.step("write", ask_model, task.n, f"prompt {release}", returns=returns)
        _linger(task, ctx)
        text = draft.text if returns is Draft else draft
        record(ctx, "writer", task.n, text)
        ctx.publish("tasks.written", Task(task.n, text, task.lingers))

    return agent


def poster(world):
    """An effect that can be checked. A release changes the step before it, and the one after."""
    agent, release = _agent("poster", world)

    async def caption(style):
        return style

    async def post(n):
        await _call(world, "posted", n)

    @agent.on("tasks.written", concurrency=CONCURRENCY)
    async def publish(task: Task, ctx):
        if task.lingers:
            await ctx.step("caption", caption, release)
        await ctx.effect("post", post, task.n, check=lambda n: world.has("posted", n))
        if task.lingers:
            await ctx.step(f"summary {release}", caption, release)
        _linger(task, ctx)
        record(ctx, "poster", task.n, task.text)
        ctx.publish("tasks.posted", task)

    return agent


def mailer(world):
    """An effect that cannot. A release renames it, which would mail twice if nothing stopped it."""
    agent, release = _agent("mailer", world)
    is_mended = MENDED in world.entries("releases")[:release]

    async def mail(n):
        if not (is_mended and world.has("mailed", n)):
            await _call(world, "mailed", n)

    @agent.on("tasks.posted", concurrency=CONCURRENCY)
    async def announce(task: Task, ctx):
        await ctx.effect(f"mail {release}", mail, task.n)
        _linger(task, ctx)
        record(ctx, "mailer", task.n, task.text)

    return agent


AGENTS = (writer, poster, mailer)


def _agent(name, world):
    release = world.count("releases")
    return Agent(name, schema=RESULTS, version=release), release


def _linger(task, ctx):
    if task.lingers and not ctx.retries:
        raise Retry(after=1)


async def _call(world, name, n):
    """A request takes a moment to arrive, and its reply a moment to return."""
    await asyncio.sleep(LATENCY)
    world.add(name, n)
    await asyncio.sleep(LATENCY)
