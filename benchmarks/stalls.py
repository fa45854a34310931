"""Trials that time a bystander's requests while another agent gives the ledger slow work."""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable
from statistics import median
from subprocess import DEVNULL, PIPE

from fiamme import Bus

from .processes import Failed
from .rig import Bench, Figures, Rig, Store

WORKER = "ours.neighbours"
PING_SECONDS = 0.1
RULES = {"subjects": {"brief": {"retention": "4s", "dedup_window": "1s"}}}
BRIEF_TASKS = 1000


async def waits_during(bus: Bus, work: Awaitable[object]) -> list[float]:
    """Requests go out at a steady pace, so a stall counts for each one that it delays."""

    async def ping() -> float:
        began = time.perf_counter()
        await bus.request("ping", timeout=None)
        return time.perf_counter() - began

    pings = []
    async with asyncio.TaskGroup() as group:
        working = group.create_task(work)
        while not working.done():
            pings.append(group.create_task(ping()))
            await asyncio.wait([working], timeout=PING_SECONDS)
    return [each.result() for each in pings]


async def blocked_statement(rig: Rig) -> Figures:
    seconds = 2 if rig.quick else 10
    async with (
        rig.bench("distant") as bench,
        Bus(bench.broker.url, config={}) as bus,
        bench.start(WORKER) as worker,
    ):
        worker.go()
        await bus.request("ping")
        quiet = await waits_during(bus, asyncio.sleep(3))
        blocked = await waits_during(bus, bus.request("block", seconds))
    if len(blocked) * PING_SECONDS < seconds / 2:
        raise Failed("the statement did not block")
    return {"quiet_ms": median(quiet) * 1000, "blocked_ms": median(blocked) * 1000}


async def many_delayed(rig: Rig, store: Store, count: int) -> Figures:
    """The worker starts on the delayed messages, and then prunes finished sessions among them."""
    async with rig.bench(store) as bench, Bus(bench.broker.url, config=RULES) as bus:
        async with bench.start(WORKER, rules=RULES) as worker:
            worker.go()
            await bus.request("plan")
            await bench.sql.wait_for_count("fiamme.outbox", 1, worker)
        await asyncio.to_thread(bench.sql.add_delayed, rig.scaled(count) - 1)
        async with bench.start(WORKER, rules=RULES) as worker:
            worker.go()
            await bus.request("ping")

            async def finish_and_prune() -> None:
                await bus.publish_many("brief", range(BRIEF_TASKS))
                await bus.request("brief")
                await bench.sql.wait_for_count("fiamme.inbox WHERE subject = 'brief'", 0, worker)
                await asyncio.sleep(1)

            waits = await waits_during(bus, finish_and_prune())
    return {"longest_ms": max(waits) * 1000}


async def mass_cancel(rig: Rig, store: Store, count: int) -> Figures:
    """The messages do not decode, so one incident holds them all."""
    count = rig.scaled(count)
    async with (
        rig.bench(store) as bench,
        Bus(bench.broker.url, config={}) as bus,
        bench.start(WORKER) as worker,
    ):
        await bus.publish_many("numbers", (f"no number {n}" for n in range(count)))
        worker.go()
        await bus.request("ping")
        held = "fiamme.work WHERE state = 'held'"
        holding = await waits_during(bus, bench.sql.wait_for_count(held, count, worker))
        [(incident,)] = bench.sql.run("SELECT id FROM fiamme.incidents")
        began = time.perf_counter()
        cancelling = await waits_during(bus, command(bench, "cancel", incident))
        seconds = time.perf_counter() - began
        if (skipped := bench.sql.count("fiamme.inbox WHERE outcome = 'skipped'")) != count:
            raise Failed(f"{skipped:,} messages of {count:,} were cancelled")
    return {"longest_ms": max(*holding, *cancelling) * 1000, "seconds": seconds}


async def command(bench: Bench, *arguments: str) -> None:
    env = os.environ | {"FIAMME_URL": bench.broker.url, "FIAMME_LEDGER": bench.ledger}
    line = [sys.executable, "-m", "fiamme", *arguments]
    process = await asyncio.create_subprocess_exec(
        *line, cwd=bench.folder, env=env, stdout=DEVNULL, stderr=PIPE
    )
    try:
        _, errors = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise Failed(f"fiamme {arguments[0]} failed\n{errors.decode()[-3000:]}")
