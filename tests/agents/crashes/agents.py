"""Agents that several of the crash tests use. A job is a number."""

import os

from fiamme import Agent
from tests.chaos.site import RESULTS, record
from tests.support import eventually


def clerk(world, *, gated=False, **options):
    """Commits a row for a job, and passes the job on. If `gated`, it waits for the world's "go"."""
    agent = Agent("clerk", schema=RESULTS)

    @agent.on("jobs", **options)
    async def work(n: int, ctx):
        world.add("started", n)
        world.add(f"started by {os.getpid()}", n)
        if gated:
            await eventually(lambda: world.count("go"), 100)
        record(ctx, "clerk", n, f"attempt {ctx.attempt}")
        ctx.publish("done", n)

    return agent


def gated_clerk(world, **options):
    return clerk(world, gated=True, **options)


def archivist(world):
    agent = Agent("archivist", schema=RESULTS)

    @agent.on("done")
    async def file(n: int, ctx):
        record(ctx, "archivist", n)

    return agent


def once_each(*jobs):
    """The rows that the clerk and the archivist leave."""
    return sorted((agent, n) for agent in ("clerk", "archivist") for n in jobs)


async def outwait_dedup_window(site):
    """Until the broker has forgotten an id that it learnt after all those before this call."""

    async def is_new():
        return not (await site.bus.publish("probe", key="probe")).duplicate

    await is_new()
    await eventually(is_new)
