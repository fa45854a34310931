"""nats-py alone: no ledger, at least once. A task is acknowledged once its output is stored."""

import asyncio
import contextlib
import itertools

import nats

from benchmarks.workload import (
    BATCH,
    OUTPUTS,
    PREFIX,
    STREAM,
    TASKS,
    Job,
    Ready,
    decode,
    encode,
    task,
)


async def raw(job: Job, ready: Ready) -> None:
    """The ceiling: pull requests on a plain subscription, and one inbox for every PubAck."""
    async with await nats.connect(job.url) as client:
        deliveries, receipts = client.new_inbox(), client.new_inbox()
        unacknowledged: dict[str, str] = {}
        received, stored = itertools.count(), itertools.count(1)

        async def pull(count: int) -> None:
            request = f"$JS.API.CONSUMER.MSG.NEXT.{STREAM}.relay"
            await client.publish(request, encode({"batch": count}), deliveries)

        async def forward(message) -> None:
            if message.reply:  # the broker's status messages have none
                receipt = f"{receipts}.{next(received)}"
                unacknowledged[receipt] = message.reply
                await client.publish(PREFIX + OUTPUTS, encode(decode(message.data)), receipt)

        async def acknowledge(receipt) -> None:
            if b'"error"' not in receipt.data:
                await client.publish(unacknowledged.pop(receipt.subject))
            if next(stored) % BATCH == 0:
                await pull(BATCH)

        await client.subscribe(deliveries, cb=forward)
        await client.subscribe(f"{receipts}.*", cb=acknowledge)
        await ready()
        await client.jetstream().add_consumer(
            STREAM, durable_name="relay", filter_subject=PREFIX + TASKS
        )
        await pull(3 * BATCH)
        await asyncio.Future()


async def fetch(job: Job, ready: Ready) -> None:
    async with await nats.connect(job.url) as client:
        jetstream = client.jetstream()
        await ready()
        async for messages in batches(jetstream, BATCH):
            receipts = [
                await jetstream.publish_async(PREFIX + OUTPUTS, encode(decode(message.data)))
                for message in messages
            ]
            for message, receipt in zip(messages, receipts, strict=True):
                await receipt
                await message.ack()


async def publish(job: Job, ready: Ready) -> None:
    tasks = [task(number) for number in range(job.count)]
    async with await nats.connect(job.url) as client:
        jetstream = client.jetstream()
        await ready()
        for each in tasks:
            await jetstream.publish(PREFIX + OUTPUTS, encode(each))


async def batches(jetstream, size: int):
    subscription = await jetstream.pull_subscribe(PREFIX + TASKS, "relay", STREAM)
    while True:
        with contextlib.suppress(TimeoutError):
            yield await subscription.fetch(size)
