"""Run the job in the first argument. The harness gives orders on stdin; closing it means stop."""

import asyncio
import contextlib
import json
import re
import resource
import sys
import time
from importlib import import_module
from pathlib import Path

import msgspec

from benchmarks.workload import Job


async def main(job: Job) -> None:
    module, _, function = job.contender.partition(".")
    contender = getattr(import_module(f"{__package__}.{module}"), function)
    go = asyncio.Event()

    async def ready() -> None:
        print("ready", flush=True)
        await go.wait()

    async def obey() -> None:
        orders = asyncio.StreamReader()
        loop = asyncio.get_running_loop()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
        async for order in orders:
            if order == b"go\n":
                go.set()
            else:
                print(json.dumps([time.process_time(), peak_resident_bytes()]), flush=True)

    async with asyncio.TaskGroup() as group:
        work = group.create_task(contender(job, ready))
        await obey()
        work.cancel()


def peak_resident_bytes() -> int:
    # On Linux, getrusage would count the parent's memory from before the exec.
    with contextlib.suppress(FileNotFoundError):
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts in bytes


asyncio.run(main(msgspec.json.decode(sys.argv[1], type=Job)))
