"""Fiamme, through its public API, and with the exporter that `fiamme run` sets up."""

import asyncio
import os
from contextlib import asynccontextmanager, contextmanager, nullcontext

from benchmarks.workload import OUTPUTS, TASKS, Job, Ready, Task, next_hop, task
from fiamme import Agent, Bus, Context


async def relay(job: Job, ready: Ready) -> None:
    agent = gated_agent(ready)
    options = {"concurrency": job.concurrency} if job.concurrency else {}

    @agent.on(TASKS, **options)
    async def forward(task: Task, ctx: Context) -> None:
        if job.wait:
            await asyncio.sleep(job.wait)
        ctx.publish(OUTPUTS, task)

    with exporting(job.collector) if job.collector else nullcontext():
        await serve(job, agent)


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


async def publish(job: Job, ready: Ready) -> None:
    tasks = [task(number) for number in range(job.count)]
    async with Bus(job.url, config={}) as bus:
        await ready()
        await bus.publish_many(OUTPUTS, tasks)


@contextmanager
def exporting(collector: str):
    # Imported here, since the first release runs this file too, and this module is internal.
    from fiamme.bus.telemetry.export import Export

    os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{collector}/v1/traces"
    export = Export()
    export.start()
    try:
        yield
    finally:
        export.finish()


def gated_agent(ready: Ready) -> Agent:
    """A lifespan is entered with the ledger open, and before any consumer is made."""

    @asynccontextmanager
    async def lifespan():
        yield await ready()

    return Agent("relay", lifespan=lifespan)


async def serve(job: Job, agent: Agent) -> None:
    config = {"defaults": {"retention": job.retention}} if job.retention else {}
    async with Bus(job.url, ledger=job.ledger, config=config) as bus:
        await bus.serve(agent)
