"""Reading stored messages."""

import asyncio

from fiamme import Bus
from fiamme.client import core_of


async def test_reading_a_stream_while_it_is_created_leaves_the_broker_up(own_nats):
    async def keep_reading():
        while True:
            await asyncio.gather(*(theirs.last(f"S{number}", "s") for _ in range(5)))

    async with Bus(own_nats.url) as first, Bus(own_nats.url) as second:
        ours, theirs = (core_of(bus).broker.jetstream for bus in (first, second))
        number, reading = 0, asyncio.create_task(keep_reading())
        try:
            for number in range(20):
                await ours.call(f"STREAM.CREATE.S{number}", {"name": f"S{number}"})
        finally:
            reading.cancel()
    assert own_nats.pid
