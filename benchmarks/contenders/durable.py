"""DBOS: a workflow for each task, named after it, whose one step publishes. Exactly once."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import nats
from dbos import DBOS, SetWorkflowID

from benchmarks.workload import BATCH, OUTPUTS, PREFIX, Job, Ready, Task, decode, encode

from .nats_py import batches


async def relay(job: Job, ready: Ready) -> None:
    database = job.ledger if "://" in job.ledger else f"sqlite:///{job.ledger}"
    DBOS(config={"name": "relay", "system_database_url": database, "log_level": "ERROR"})
    loop = asyncio.get_running_loop()
    async with await nats.connect(job.url) as client:
        jetstream = client.jetstream()

        @DBOS.step()
        def publish(task: Task) -> None:
            headers = {"Nats-Msg-Id": str(task.number)}
            sending = jetstream.publish(PREFIX + OUTPUTS, encode(task), headers=headers)
            asyncio.run_coroutine_threadsafe(sending, loop).result()

        @DBOS.workflow()
        def forward(task: Task) -> None:
            publish(task)

        def run(task: Task) -> None:
            with SetWorkflowID(str(task.number)):
                forward(task)

        async def deliver(message) -> None:
            await loop.run_in_executor(threads, run, decode(message.data))
            await message.ack()

        threads = ThreadPoolExecutor(job.concurrency)
        await asyncio.to_thread(DBOS.launch)
        try:
            await ready()
            async for messages in batches(jetstream, BATCH):
                await asyncio.gather(*map(deliver, messages))
        finally:
            await asyncio.to_thread(threads.shutdown)
            await asyncio.to_thread(DBOS.destroy)
