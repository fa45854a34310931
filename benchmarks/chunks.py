"""How long a chunk takes from `ctx.emit` to its reader, with both in this process."""

import asyncio
import statistics
import time

from fiamme import Agent, Bus, Context

from .processes import Failed
from .rig import Figures, Rig

RATE, SECONDS = 50, 10


async def latency(rig: Rig, streams: int) -> Figures:
    streams, agent = rig.scaled(streams), Agent("emitter")
    everyone = asyncio.Barrier(streams + 1)

    @agent.on("speak", concurrency=streams)
    async def speak(number: int, ctx: Context) -> None:
        await everyone.wait()
        await ctx.step("talk", _talk, ctx, time.time() + number / streams / RATE)

    async with (
        rig.bench() as bench,
        Bus(bench.broker.url, ledger=bench.ledger, config={}) as bus,
        bus.running(agent),
    ):
        receipts = await bus.publish_many("speak", range(streams))
        readers = asyncio.gather(*(_read(bus, receipt.session) for receipt in receipts))
        await everyone.wait()
        cpu = time.process_time()
        delays = [delay for stream in await readers for delay in stream]
        cpu = time.process_time() - cpu
    if len(delays) != streams * RATE * SECONDS:
        raise Failed(f"{len(delays):,} chunks arrived, of {streams * RATE * SECONDS:,}")
    centiles = statistics.quantiles(delays, n=100)
    return {
        "median_ms": centiles[49] * 1000,
        "p99_ms": centiles[98] * 1000,
        "cpu_us": cpu / len(delays) * 1e6,
    }


async def _talk(ctx: Context, start: float) -> None:
    """Each chunk is the time when it was due, so a handler that lags counts too."""
    for place in range(RATE * SECONDS):
        due = start + place / RATE
        await asyncio.sleep(due - time.time())
        ctx.emit(f"{due:.6f}")


async def _read(bus: Bus, session: str) -> list[float]:
    return [time.time() - float(chunk.data) async for chunk in bus.stream(session)]
