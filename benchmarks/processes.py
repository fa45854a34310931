"""A contender's process, seen from the harness."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import psutil

from tests.release.versions import Version

from .workload import Job, encode

ROOT = Path(__file__).parent.parent
PATIENCE_SECONDS = 60


class Failed(Exception):
    """A trial that gives no figure."""


class Usage(NamedTuple):
    cpu_seconds: float
    peak_bytes: int


class Contender:
    def __init__(self, process: asyncio.subprocess.Process, log: Path) -> None:
        self._process, self._log = process, log

    def go(self) -> None:
        self._process.stdin.write(b"go\n")

    async def usage(self) -> Usage:
        self._process.stdin.write(b"usage\n")
        return Usage(*json.loads(await self.next_line()))

    def resident_bytes(self) -> int:
        return psutil.Process(self._process.pid).memory_info().rss

    async def next_line(self) -> bytes:
        line = await asyncio.wait_for(self._process.stdout.readline(), PATIENCE_SECONDS)
        if not line:
            raise self.failure("the contender exited")
        return line

    def check_alive(self) -> None:
        if self._process.returncode is not None:
            raise self.failure("the contender exited")

    def failure(self, what: str) -> Failed:
        return Failed(f"{what}\n{self._log.read_text()[-3000:]}")


@asynccontextmanager
async def started(
    job: Job, log: Path, py_spy: Sequence[str], version: Version
) -> AsyncIterator[Contender]:
    """Enters when the contender is ready. On exit it must stop cleanly."""
    command = [sys.executable, "-m", "benchmarks.contenders", encode(job).decode()]
    with log.open("ab") as errors:
        process = await asyncio.create_subprocess_exec(
            *command, cwd=ROOT, env=version.environment(), stdin=PIPE, stdout=PIPE, stderr=errors
        )
    contender, profiler = Contender(process, log), None
    try:
        await contender.next_line()
        if py_spy:
            profiler = await asyncio.create_subprocess_exec(
                "py-spy", "record", "--pid", str(process.pid), *py_spy, stdout=sys.stderr
            )
            await asyncio.sleep(0.5)  # it gives no sign of having attached
        yield contender
        process.stdin.close()
        if await asyncio.wait_for(process.wait(), PATIENCE_SECONDS):
            raise contender.failure("the contender failed while stopping")
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
        if profiler:
            await profiler.wait()
