"""A trial runs one contender once, checks its outputs against the broker, and gives figures."""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

from . import history
from .collector import Collector
from .processes import Failed
from .rig import Rig
from .workload import OUTPUTS, PREFIX

Figures = dict[str, float]

OURS = "ours.relay"
BACKLOG = 20_000
HISTORY = 1_000_000
LARGE, MEGABYTE = 200, 1_000_000
SPANS_PER_MESSAGE = 2  # process and send


async def relay(
    rig: Rig,
    contender: str = OURS,
    count: int = BACKLOG,
    *,
    size: int = 256,
    keyed: bool = False,
    replicas: int = 1,
    postgres: bool = False,
    sync_always: bool = False,
    ledger: str | None = None,
    **options,
) -> Figures:
    """From when the contender is ready until the broker has stored the last output."""
    count = rig.scaled(count)
    ledger = rig.postgres.new_database() if postgres else ledger
    async with rig.bench(sync_always=sync_always) as bench:
        if retention := options.get("retention"):
            await bench.stream.set_retention(retention)
        await bench.load(contender, 0 if contender.endswith(".publish") else count, size, keyed)
        async with AsyncExitStack() as stack:
            workers = [
                await stack.enter_async_context(bench.start(contender, count, ledger, **options))
                for _ in range(replicas)
            ]
            before = [await worker.usage() for worker in workers]
            began = time.time()
            for worker in workers:
                worker.go()
            await bench.stream.wait_for_outputs(count, workers)
            after = [await worker.usage() for worker in workers]
        await bench.stream.check_outputs(count)
        ended = await bench.stream.time_stored(last_by_subj=PREFIX + OUTPUTS)
        cpu = sum(each.cpu_seconds for each in after) - sum(each.cpu_seconds for each in before)
        figures = {
            "messages": count,
            "began": began,
            "rate": count / (ended - began),
            "cpu_us": cpu / count * 1e6,
            "peak_mb": max(each.peak_bytes for each in after) / 1e6,
        }
        if contender == OURS and not ledger:
            figures["ledger_bytes"] = history.bytes_in_use(bench.ledger) / count
        return figures


async def released(rig: Rig) -> Figures:
    return await relay(rig, concurrency=256, version=rig.release)


async def traced(rig: Rig) -> Figures:
    with Collector() as collector:
        figures = await relay(rig, concurrency=256, collector=collector.url)
    count = figures["messages"]
    return figures | {
        "rate": min(figures["rate"], count / (collector.last_arrival - figures["began"])),
        "spans": collector.spans,
        "spans_lost": max(0, SPANS_PER_MESSAGE * count - collector.spans),
    }


async def dbos_on_postgres(rig: Rig) -> Figures:
    """Whether threads help depends on the disk, so the faster way counts."""
    runs = [await relay(rig, "durable.relay", 400, postgres=True, concurrency=n) for n in (1, 16)]
    return max(runs, key=lambda run: run["rate"])


async def chain(rig: Rig, contender: str, hops: int = 100) -> Figures:
    async with rig.bench() as bench:
        await bench.load(contender, 1)
        async with bench.start(contender, hops) as worker:
            worker.go()
            await bench.stream.wait_for_outputs(1, [worker])
        await bench.stream.check_outputs(1)
        # The first message waited for the contender to start, so the clock starts at the second.
        times = [await bench.stream.time_stored(seq=2 + hop) for hop in range(hops + 1)]
    gaps = [later - earlier for earlier, later in pairwise(times)]
    return {"messages": hops, "hop_ms": median(gaps) * 1000, "slowest_hop_ms": max(gaps) * 1000}


async def long_ledger(rig: Rig, keyed: bool) -> str:
    """Trials share it. What one has pruned is put back for the next."""
    ledger = rig.folder / ("keyed.db" if keyed else "unkeyed.db")
    if not ledger.exists():
        await relay(rig, count=1000, keyed=keyed, ledger=str(ledger))
    history.fill(str(ledger), rig.scaled(HISTORY), keyed=keyed)
    return str(ledger)


async def with_history(rig: Rig, *, keyed: bool, pruning: bool, count: int = BACKLOG) -> Figures:
    ledger = await long_ledger(rig, keyed)
    retention = history.SHORT_RETENTION if pruning else None
    figures = await relay(
        rig, OURS, count, concurrency=256, keyed=keyed, ledger=ledger, retention=retention
    )
    pruned = rig.scaled(HISTORY) - history.old_rows(ledger)
    if bool(pruned) != pruning:
        raise Failed(f"{pruned:,} rows were pruned, with pruning {'due' if pruning else 'not due'}")
    return figures | {"rows": rig.scaled(HISTORY), "pruned": pruned}


async def outage(rig: Rig, count: int = BACKLOG, size: int = 256) -> Figures:
    count, seconds = rig.scaled(count), rig.scaled(60)
    async with rig.bench() as bench:
        await bench.load(OURS, count, size)
        async with bench.start(OURS, count, concurrency=256) as worker:
            worker.go()
            await bench.stream.wait_for_outputs(count // 10, [worker])
            await asyncio.to_thread(bench.broker.stop)
            await asyncio.sleep(seconds)
            await asyncio.to_thread(bench.broker.start)
            await bench.stream.wait_for_outputs(count, [worker])
            usage = await worker.usage()
        await bench.stream.check_outputs(count)
    return {"messages": count, "seconds": seconds, "peak_mb": usage.peak_bytes / 1e6}


async def idle(rig: Rig) -> Figures:
    seconds = 3 if rig.quick else 12
    async with rig.bench() as bench, bench.start("ours.idle", 50) as worker:
        worker.go()
        await asyncio.sleep(1)
        before = await worker.usage()
        await asyncio.sleep(seconds)
        after = await worker.usage()
    return {"percent": (after.cpu_seconds - before.cpu_seconds) / seconds * 100}


async def reports(rig: Rig) -> Figures:
    ledger = await long_ledger(rig, keyed=False)
    async with rig.bench() as bench:
        await bench.load(OURS, 1)
        settings = {"FIAMME_URL": bench.broker.url, "FIAMME_LEDGER": ledger}
        async with bench.start(OURS, 1, ledger) as worker:
            worker.go()
            await bench.stream.wait_for_outputs(1, [worker])
        await bench.stream.check_outputs(1)
        return {
            "rows": rig.scaled(HISTORY),
            "trace": await command(rig, "trace", history.any_session(ledger)[:12], **settings),
            "status": await command(rig, "status", **settings),
        }


async def usage_text(rig: Rig) -> Figures:
    return {"seconds": await command(rig, "--help")}


async def command(rig: Rig, *arguments: str, **settings: str) -> float:
    program, began = Path(sys.executable).with_name("fiamme"), time.perf_counter()
    process = await asyncio.create_subprocess_exec(
        program, *arguments, cwd=rig.folder, env=os.environ | settings, stdout=DEVNULL, stderr=PIPE
    )
    _, errors = await process.communicate()
    if process.returncode:
        raise Failed(f"fiamme {arguments[0]} failed\n{errors.decode()[-3000:]}")
    return time.perf_counter() - began


class Trial(NamedTuple):
    run: Callable[[Rig], Awaitable[Figures]]
    repeated: bool = True
    """False where a run is long, and its figure hardly varies."""


def _relay(contender: str = OURS, count: int = BACKLOG, repeated: bool = True, **options) -> Trial:
    return Trial(partial(relay, contender=contender, count=count, **options), repeated)


TRIALS = {
    "fiamme": _relay(concurrency=256),
    "release": Trial(released),
    "nats-raw": _relay("nats_py.raw"),
    "nats-fetch": _relay("nats_py.fetch"),
    "faststream": _relay("fast_stream.batched"),
    "faststream-each": _relay("fast_stream.each"),
    "textbook": _relay("textbook.relay", 2000),
    "dbos": _relay("durable.relay", 300, concurrency=1),  # on SQLite, more threads are slower
    "fiamme-default": _relay(),
    "fiamme-traced": Trial(traced),
    "fiamme-sync": _relay(count=5000, concurrency=256, sync_always=True),
    "faststream-each-sync": _relay("fast_stream.each", 5000, sync_always=True),
    "faststream-sync": _relay("fast_stream.batched", 5000, sync_always=True),
    "fiamme-chain": Trial(partial(chain, contender="ours.chain")),
    "textbook-chain": Trial(partial(chain, contender="textbook.chain")),
    "fiamme-publish": _relay("ours.publish"),
    "nats-publish": _relay("nats_py.publish", 5000),
    "fiamme-waiting": _relay(count=10_000, repeated=False, concurrency=1000, wait=1.0),
    "fiamme-history": Trial(partial(with_history, keyed=False, pruning=False)),
    "fiamme-pruning": Trial(partial(with_history, keyed=False, pruning=True)),
    "fiamme-sustained": Trial(
        partial(with_history, keyed=False, pruning=True, count=200_000), repeated=False
    ),
    "fiamme-keyed": _relay(concurrency=256, keyed=True),
    "fiamme-keyed-history": Trial(partial(with_history, keyed=True, pruning=False)),
    "fiamme-keyed-pruning": Trial(partial(with_history, keyed=True, pruning=True)),
    "fiamme-backlog": _relay(count=200_000, repeated=False, concurrency=256),
    "fiamme-large": _relay(count=LARGE, repeated=False, concurrency=256, size=MEGABYTE),
    "fiamme-large-slow": _relay(
        count=LARGE, repeated=False, concurrency=256, size=MEGABYTE, wait=1.0
    ),
    "fiamme-outage": Trial(outage, repeated=False),
    "fiamme-large-outage": Trial(partial(outage, count=LARGE, size=MEGABYTE), repeated=False),
    "fiamme-idle": Trial(idle, repeated=False),
    "fiamme-reports": Trial(reports),
    "fiamme-help": Trial(usage_text),
    "fiamme-postgres": _relay(concurrency=256, postgres=True),
    "dbos-postgres": Trial(dbos_on_postgres),
    "fiamme-one-replica": _relay(count=1000, repeated=False, postgres=True, wait=0.1),
    "fiamme-four-replicas": _relay(count=4000, repeated=False, postgres=True, wait=0.1, replicas=4),
}
