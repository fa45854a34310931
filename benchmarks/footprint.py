"""Trials of what a worker costs while it waits."""

import asyncio
import time
from statistics import median

from fiamme import Bus

from .processes import Contender
from .rig import Figures, Rig
from .throughput import RELAY
from .workload import OUTPUTS, PREFIX

SIGNALS = 30


async def percent_of_a_core(rig: Rig, worker: Contender) -> float:
    seconds = 3 if rig.quick else 10
    await asyncio.sleep(1)
    before = await worker.usage()
    await asyncio.sleep(seconds)
    return ((await worker.usage()).cpu_seconds - before.cpu_seconds) / seconds * 100


async def idle(rig: Rig) -> Figures:
    async with rig.bench() as bench, bench.start("ours.idle", 50) as worker:
        worker.go()
        return {"percent": await percent_of_a_core(rig, worker)}


async def parked(rig: Rig, count: int) -> Figures:
    """One worker parks every handler. A second starts on that ledger, and gets the signals."""
    count, delays = rig.scaled(count), []
    async with rig.bench() as bench:
        await bench.load("ours.approvals", count)
        async with bench.start("ours.approvals") as worker:
            before = worker.resident_bytes()
            worker.go()
            await bench.sql.wait_for_count("fiamme.work WHERE state = 'parked'", count, worker)
            percent = await percent_of_a_core(rig, worker)
            grown = worker.resident_bytes() - before
        async with (
            Bus(bench.broker.url, config={}) as bus,
            bench.start("ours.approvals") as worker,
        ):
            worker.go()
            await asyncio.sleep(2)
            restarted = worker.resident_bytes() - before
            for number in range(SIGNALS):
                began = time.time()
                await bus.signal("approval", number * (count // SIGNALS), True)
                await bench.stream.wait_for_outputs(number + 1, [worker])
                delays.append(await bench.stream.time_stored(last_by_subj=PREFIX + OUTPUTS) - began)
        await bench.stream.check_outputs(SIGNALS)
    return {
        "grown_mb": grown / 1e6,
        "restarted_mb": restarted / 1e6,
        "percent": percent,
        "signal_ms": median(delays) * 1000,
    }


async def outage(rig: Rig, count: int, size: int) -> Figures:
    count = rig.scaled(count)
    async with rig.bench() as bench:
        await bench.load(RELAY, count, size)
        async with bench.start(RELAY, count, concurrency=256) as worker:
            worker.go()
            await bench.stream.wait_for_outputs(count // 10, [worker])
            await asyncio.to_thread(bench.broker.stop)
            await asyncio.sleep(rig.scaled(10))
            await asyncio.to_thread(bench.broker.start)
            await bench.stream.wait_for_outputs(count, [worker])
            usage = await worker.usage()
        await bench.stream.check_outputs(count)
    return {"peak_mb": usage.peak_bytes / 1e6}
