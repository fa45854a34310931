"""FastStream, at least once, with logging and dependency injection off.

Publishing with `stream=` waits for the broker to store the output. `max_workers` is slower; a
publisher object, or FastStream's own decoding, makes no clear difference.
"""

import asyncio

from faststream.nats import JStream, NatsBroker, PullSub
from faststream.nats.opentelemetry import NatsTelemetryMiddleware

from benchmarks.workload import BATCH, OUTPUTS, PREFIX, STREAM, TASKS, Job, Ready, decode, encode

from .exporting import exporting


async def batched(job: Job, ready: Ready) -> None:
    """Its fastest: the handler takes a whole batch, and one failure redelivers all of it."""
    broker = NatsBroker(job.url, logger=None, apply_types=False)

    @subscriber(broker, PullSub(BATCH, timeout=0.02, batch=True))
    async def forward(bodies):
        await asyncio.gather(*[publish(broker, body) for body in bodies])

    await serve(broker, ready)


async def each(job: Job, ready: Ready) -> None:
    """As it is usually written, and as Fiamme works: a handler call for each message."""
    middlewares = [NatsTelemetryMiddleware()] if job.collector else []
    broker = NatsBroker(job.url, logger=None, apply_types=False, middlewares=middlewares)

    @subscriber(broker, PullSub(BATCH, timeout=0.02))
    async def forward(body):
        await publish(broker, body)

    with exporting(job.collector):
        await serve(broker, ready)


def subscriber(broker: NatsBroker, pull: PullSub):
    async def undecoded(message):
        return message.body

    stream = JStream(STREAM, declare=False)
    return broker.subscriber(
        PREFIX + TASKS,
        stream=stream,
        durable="relay",
        pull_sub=pull,
        decoder=undecoded,
        no_reply=True,
    )


def publish(broker: NatsBroker, body: bytes):
    return broker.publish(encode(decode(body)), PREFIX + OUTPUTS, stream=STREAM, timeout=30)


async def serve(broker: NatsBroker, ready: Ready) -> None:
    await broker.connect()
    await ready()
    try:
        await broker.start()
        await asyncio.Future()
    finally:
        await broker.stop()
