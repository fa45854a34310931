"""Trials that time a contender's way through a backlog, and check its outputs."""

import asyncio
import time
from contextlib import AsyncExitStack
from itertools import pairwise
from statistics import median

from .collector import Collector
from .processes import Failed
from .rig import Bench, Figures, Rig, Store
from .workload import OUTPUTS, PREFIX

RELAY = "ours.relay"
SPANS_PER_MESSAGE = {RELAY: 2, "fast_stream.each": 3}
"""Both have `process` and `send`. FastStream adds `create` for a task that has no trace yet."""


async def backlog(
    rig: Rig, contender: str, count: int, store: Store = "sqlite", **options
) -> Figures:
    async with rig.bench(store) as bench:
        return await work_through(bench, contender, rig.scaled(count), **options)


async def work_through(
    bench: Bench,
    contender: str,
    count: int,
    *,
    size: int = 256,
    keyed: bool = False,
    replicas: int = 1,
    **options,
) -> Figures:
    """From when every replica is ready until the broker has stored the last output."""
    await bench.load(contender, count, size, keyed, typed="version" not in options)
    async with AsyncExitStack() as stack:
        workers = [
            await stack.enter_async_context(bench.start(contender, count, **options))
            for _ in range(replicas)
        ]
        before = [await worker.usage() for worker in workers]
        began = time.time()
        for worker in workers:
            worker.go()
        await bench.stream.wait_for_outputs(count, workers)
        after = [await worker.usage() for worker in workers]
    await bench.stream.check_outputs(count)
    if contender == "ours.agent" and (rows := bench.sql.count("results")) != count:
        raise Failed(f"{count:,} handlers inserted {rows:,} rows")
    ended = await bench.stream.time_stored(last_by_subj=PREFIX + OUTPUTS)
    cpu = sum(each.cpu_seconds for each in after) - sum(each.cpu_seconds for each in before)
    figures = {
        "messages": count,
        "began": began,
        "rate": count / (ended - began),
        "cpu_us": cpu / count * 1e6,
        "peak_mb": max(each.peak_bytes for each in after) / 1e6,
    }
    if contender == RELAY and not bench.sql.is_postgres:
        figures["ledger_bytes"] = bench.sql.sqlite_bytes() / count
    return figures


async def released(rig: Rig, count: int) -> Figures:
    return await backlog(rig, RELAY, count, concurrency=256, version=rig.release)


async def traced(rig: Rig, contender: str, count: int) -> Figures:
    """The clock runs until the last span has arrived as well."""
    with Collector() as collector:
        figures = await backlog(rig, contender, count, concurrency=256, collector=collector.url)
    count = figures["messages"]
    if collector.spans < (expected := SPANS_PER_MESSAGE[contender] * count):
        raise Failed(f"{collector.spans:,} spans of {expected:,} arrived")
    rate = min(figures["rate"], count / (collector.last_arrival - figures["began"]))
    return figures | {"rate": rate}


async def with_history(rig: Rig, count: int, rows: int) -> Figures:
    async with rig.bench() as first, rig.bench() as bench:
        await work_through(first, RELAY, 1, keyed=True)
        await asyncio.to_thread(first.sql.add_keyed_history, rig.scaled(rows))
        bench.ledger, bench.sql = first.ledger, first.sql
        return await work_through(bench, RELAY, rig.scaled(count), keyed=True, concurrency=256)


async def chain(rig: Rig, hops: int = 100) -> Figures:
    async with rig.bench() as bench:
        await bench.load("ours.chain", 1)
        async with bench.start("ours.chain", hops) as worker:
            worker.go()
            await bench.stream.wait_for_outputs(1, [worker])
        await bench.stream.check_outputs(1)
        # The first message waited for the contender to start, so the clock starts at the second.
        times = [await bench.stream.time_stored(seq=2 + hop) for hop in range(hops + 1)]
    return {"hop_ms": median(later - earlier for earlier, later in pairwise(times)) * 1000}
