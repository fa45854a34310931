"""Fiamme, through its public API."""

import asyncio
from contextlib import asynccontextmanager

from fiamme import Agent, Bus, Context

from ..workload import OUTPUTS, TASKS, Job, Ready, Task, next_hop, task


async def relay(job: Job, ready: Ready) -> None:
    if job.collector:
        export_spans(job.collector)
    agent = gated_agent(ready)
    options = {"concurrency": job.concurrency} if job.concurrency else {}

    @agent.on(TASKS, **options)
    async def forward(task: Task, ctx: Context) -> None:
        if job.wait:
            await asyncio.sleep(job.wait)
        ctx.publish(OUTPUTS, task)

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


def export_spans(collector: str) -> None:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # The default queue drops what overflows 2,048 spans. The clock runs until the last arrives.
    exporter = OTLPSpanExporter(f"{collector}/v1/traces")
    processor = BatchSpanProcessor(exporter, max_queue_size=2**16, schedule_delay_millis=50)
    provider = TracerProvider()
    provider.add_span_processor(processor)
    trace.set_tracer_provider(provider)
