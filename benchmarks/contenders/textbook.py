"""The textbook inbox and outbox on aiosqlite: exactly once, with one synced commit a message."""

from collections.abc import Callable

import aiosqlite
import nats

from benchmarks.workload import (
    BATCH,
    OUTPUTS,
    PREFIX,
    TASKS,
    Job,
    Ready,
    Task,
    decode,
    encode,
    next_hop,
)

from .nats_py import batches

SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE inbox (id integer PRIMARY KEY);
    CREATE TABLE outbox (id integer PRIMARY KEY, subject text, body blob);
"""


async def relay(job: Job, ready: Ready) -> None:
    await serve(job, ready, BATCH, lambda task: (OUTPUTS, task))


async def chain(job: Job, ready: Ready) -> None:
    def hop(task: Task) -> tuple[str, Task]:
        return TASKS if task.number < job.count else OUTPUTS, next_hop(task)

    await serve(job, ready, 1, hop)


async def serve(
    job: Job, ready: Ready, batch: int, handle: Callable[[Task], tuple[str, Task]]
) -> None:
    async with await nats.connect(job.url) as client, aiosqlite.connect(job.ledger) as db:
        await db.executescript(SCHEMA)
        jetstream = client.jetstream()

        async def deliver(task: Task) -> None:
            id = task.number
            if not (await db.execute("INSERT OR IGNORE INTO inbox VALUES (?)", [id])).rowcount:
                return
            subject, output = handle(task)
            body = encode(output)
            await db.execute("INSERT INTO outbox VALUES (?, ?, ?)", [id, subject, body])
            await db.commit()
            await jetstream.publish(PREFIX + subject, body, headers={"Nats-Msg-Id": str(id)})
            await db.execute("DELETE FROM outbox WHERE id = ?", [id])  # joins the next commit

        await ready()
        async for messages in batches(jetstream, batch):
            for message in messages:
                await deliver(decode(message.data))
                await message.ack()
