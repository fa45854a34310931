"""Bodies that go through the object store: their time against the bare store's, and a backlog."""

import asyncio
import io
import os
import time

import nats

from fiamme import Agent, Bus

from .processes import Failed
from .rig import Figures, Rig, Store
from .throughput import RELAY
from .workload import TASKS, task

SETTINGS = {"broker": {"max_body": "64MiB"}}


async def one_body(rig: Rig, size: int, store: Store = "sqlite") -> Figures:
    """From `publish` to the handler's first line, and then nats-py's `put` and `get`."""
    body, agent, arrived = os.urandom(rig.scaled(size)), Agent("reader"), asyncio.Queue()

    @agent.on(TASKS)
    async def read(payload: bytes) -> None:
        arrived.put_nowait((time.perf_counter(), payload))

    async with rig.bench(store) as bench:
        bus = Bus(bench.broker.url, ledger=bench.ledger, config=SETTINGS)
        async with bus, bus.running(agent):
            began = time.perf_counter()
            await bus.publish(TASKS, body)
            ended, payload = await arrived.get()
        async with await nats.connect(bench.broker.url) as client:
            bucket, copy = await client.jetstream().create_object_store("bare"), io.BytesIO()
            bare = time.perf_counter()
            await bucket.put("body", body)
            await bucket.get("body", writeinto=copy)  # without `writeinto` it is far slower
            bare = time.perf_counter() - bare
    if not payload == copy.getvalue() == body:
        raise Failed("a body changed on its way")
    return {"seconds": ended - began, "bare_seconds": bare, "times": (ended - began) / bare}


async def backlog(rig: Rig, count: int, size: int) -> Figures:
    """The relay passes each body on, so it reads and writes objects."""
    async with rig.bench() as bench, Bus(bench.broker.url, config=SETTINGS) as bus:
        await bus.publish_many(TASKS, (task(n, rig.scaled(size)) for n in range(count)))
        async with bench.start(RELAY, count, concurrency=256, rules=SETTINGS) as relay:
            relay.go()
            await bench.stream.wait_for_outputs(count, [relay])
            return {"peak_mb": (await relay.usage()).peak_bytes / 1e6}
