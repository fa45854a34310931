"""Fiamme, through its public API."""

import asyncio
from contextlib import asynccontextmanager

from benchmarks.workload import (
    OUTPUTS,
    QUICK_STEPS,
    SLOTS,
    STEP_SECONDS,
    TASKS,
    Job,
    Ready,
    Task,
    next_hop,
)
from fiamme import Agent, Bus, Context

from .exporting import exporting

RESULTS = "CREATE TABLE IF NOT EXISTS results (number bigint)"
INSERT = "INSERT INTO results VALUES (:number)"


async def think(number: int, seconds: float) -> int:
    if seconds:
        await asyncio.sleep(seconds)
    return number


async def agent(job: Job, ready: Ready) -> None:
    agent = gated_agent(ready, schema=RESULTS)

    @agent.on(TASKS, concurrency=SLOTS)
    async def work(task: Task, ctx: Context) -> None:
        number = await ctx.step("think", think, task.number, STEP_SECONDS)
        ctx.db.stage(INSERT, {"number": number})
        ctx.publish(OUTPUTS, task)

    await serve(job, agent)


async def steps(job: Job, ready: Ready) -> None:
    agent = gated_agent(ready)

    @agent.on(TASKS, concurrency=1)
    async def work(task: Task, ctx: Context) -> None:
        for number in range(QUICK_STEPS):
            await ctx.step(f"think-{number}", think, number, 0)
        ctx.publish(OUTPUTS, task)

    await serve(job, agent)


async def relay(job: Job, ready: Ready) -> None:
    agent = gated_agent(ready)
    options = {"concurrency": job.concurrency} if job.concurrency else {}

    @agent.on(TASKS, **options)
    async def forward(task: Task, ctx: Context) -> None:
        ctx.publish(OUTPUTS, task)

    with exporting(job.collector):
        await serve(job, agent)


async def approvals(job: Job, ready: Ready) -> None:
    agent = gated_agent(ready)

    @agent.on(TASKS)
    async def approve(task: Task, ctx: Context) -> None:
        await ctx.wait("approval", task.number, returns=bool, timeout="3d")
        ctx.publish(OUTPUTS, task)

    await serve(job, agent)


async def neighbours(job: Job, ready: Ready) -> None:
    """A bystander, and in the same process an agent that gives the ledger slow work."""
    bystander, busy = gated_agent(ready, schema=RESULTS), Agent("busy")

    @bystander.on("ping")
    async def ping(_: None, ctx: Context) -> None:
        ctx.db.stage(INSERT, {"number": 0})

    @busy.on("block")
    async def block(seconds: float, ctx: Context) -> None:
        ctx.db.stage("SELECT pg_sleep(:seconds)", {"seconds": seconds})

    @busy.on("plan")
    async def plan(_: None, ctx: Context) -> None:
        ctx.publish("reminders", delay="30d")

    @busy.on("brief", concurrency=256)
    async def brief(_: object) -> None:
        pass

    @busy.on("numbers", concurrency=256)
    async def number(_: int) -> None:
        pass

    await serve(job, bystander, busy)


async def chain(job: Job, ready: Ready) -> None:
    agent = gated_agent(ready)

    @agent.on(TASKS)
    async def hop(task: Task, ctx: Context) -> None:
        ctx.publish(TASKS if task.number < job.count else OUTPUTS, next_hop(task))

    await serve(job, agent)


async def idle(job: Job, ready: Ready) -> None:
    async def forward(task: Task, ctx: Context) -> None:
        ctx.publish(OUTPUTS, task)

    agents = [Agent(f"idle-{number}") for number in range(job.count)]
    for agent in agents:
        agent.on(f"{TASKS}.{agent.name}")(forward)
    async with Bus(job.url, ledger=job.ledger, config={}) as bus, bus.running(*agents):
        await ready()
        await asyncio.Future()


def gated_agent(ready: Ready, **options) -> Agent:
    """A lifespan is entered with the ledger open, and before any consumer is made."""

    @asynccontextmanager
    async def lifespan():
        yield await ready()

    return Agent("relay", lifespan=lifespan, **options)


async def serve(job: Job, *agents: Agent) -> None:
    async with Bus(job.url, ledger=job.ledger, config=job.rules) as bus:
        await bus.serve(*agents)
