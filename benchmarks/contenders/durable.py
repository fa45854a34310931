"""DBOS: a workflow for each task, named after it. Exactly once.

Its settings are the fastest that keep it durable: no ping before each use of a connection, and WAL
on SQLite. Workflows are called directly, since its queues would add polling.
"""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import nats
from dbos import DBOS, SetWorkflowID

from benchmarks.workload import (
    OUTPUTS,
    PREFIX,
    QUICK_STEPS,
    SLOTS,
    STEP_SECONDS,
    STREAM,
    TASKS,
    Job,
    Ready,
    Task,
    decode,
    encode,
)


@DBOS.step()
def think(number: int, seconds: float) -> int:
    if seconds:
        time.sleep(seconds)
    return number


@DBOS.workflow()
def with_steps(task: Task, count: int, seconds: float) -> None:
    for number in range(count):
        think(number, seconds)


async def agent(job: Job, ready: Ready) -> None:
    await serve(job, ready, SLOTS, lambda task: with_steps(task, 1, STEP_SECONDS))


async def steps(job: Job, ready: Ready) -> None:
    await serve(job, ready, 1, lambda task: with_steps(task, QUICK_STEPS, 0))


async def relay(job: Job, ready: Ready) -> None:
    """On SQLite, more threads are slower."""
    await serve(job, ready, 1, lambda task: with_steps(task, 0, 0))


async def serve(job: Job, ready: Ready, slots: int, workflow: Callable[[Task], None]) -> None:
    """The output leaves after the workflow has given up its slot, so it costs DBOS no write."""
    configure(job.ledger)
    loop, threads = asyncio.get_running_loop(), ThreadPoolExecutor(slots)
    fetched = asyncio.Semaphore(slots + 2)

    def run(task: Task) -> None:
        with SetWorkflowID(str(task.number)):
            workflow(task)

    async def deliver(message) -> None:
        task = decode(message.data)
        await loop.run_in_executor(threads, run, task)
        fetched.release()
        headers = {"Nats-Msg-Id": str(task.number)}
        await jetstream.publish(PREFIX + OUTPUTS, encode(task), headers=headers)
        await message.ack()

    async with await nats.connect(job.url) as client, asyncio.TaskGroup() as group:
        jetstream = client.jetstream()
        await asyncio.to_thread(DBOS.launch)
        try:
            subscription = await jetstream.pull_subscribe(PREFIX + TASKS, "relay", STREAM)
            await ready()
            while True:
                with contextlib.suppress(TimeoutError):
                    for message in await subscription.fetch(4):
                        await fetched.acquire()
                        group.create_task(deliver(message))
        finally:
            await asyncio.to_thread(threads.shutdown)
            await asyncio.to_thread(DBOS.destroy)


def configure(database: str) -> None:
    if "://" not in database:
        with contextlib.closing(sqlite3.connect(database)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
        database = f"sqlite:///{database}"
    DBOS(
        config={
            "name": "bench",
            "system_database_url": database,
            "log_level": "ERROR",
            "db_engine_kwargs": {"pool_pre_ping": False},
        }
    )
