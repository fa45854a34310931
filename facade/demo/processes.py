"""The demo's processes: each is a real `fiamme run`."""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self, TypeVar

from fiamme.protocols.errors import FiammeError

from . import agents

T = TypeVar("T")

LOG = "agents.log"
WAIT_SECONDS = 60.0
STOP_SECONDS = 5.0


class Processes:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._running: dict[Process, str] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in self._running:
                with contextlib.suppress(ProcessLookupError):
                    process.send_signal(number)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STOP_SECONDS):
                    await asyncio.gather(*(process.wait() for process in self._running))
                return

    async def start(self, *names: str, to_be_killed: bool = False) -> Process:
        with (self._folder / LOG).open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "fiamme", "run"),
                *(f"{agents.__name__}:{name}" for name in names),
                cwd=self._folder,
                env=os.environ | {agents.TO_BE_KILLED: "1" if to_be_killed else ""},
                stdin=PIPE,
                stdout=PIPE,
                stderr=log,
                start_new_session=True,  # so that only the demo receives Ctrl-C
            )
        self._running[process] = " and ".join(names)
        return process

    async def kill_at_crash_point(self, process: Process) -> None:
        assert process.stdout
        line = asyncio.create_task(process.stdout.readline())

        async def reached() -> bool:
            return line.done() and line.result().decode().strip() == agents.AT_CRASH_POINT

        try:
            await self.until(f"the {self._running[process]} to start work", reached)
        finally:
            line.cancel()
        await self.kill(process)

    async def kill(self, process: Process) -> None:
        process.kill()
        await process.wait()
        del self._running[process]

    async def until(self, what: str, check: Callable[[], Awaitable[T | None]]) -> T:
        deadline = asyncio.get_running_loop().time() + WAIT_SECONDS
        while not (found := await check()):
            for process, name in self._running.items():
                if process.returncode is not None:
                    raise self._failed(f"the process of {name} ended by itself")
            if asyncio.get_running_loop().time() > deadline:
                raise self._failed(f"it waited {WAIT_SECONDS:g} s for {what}")
            await asyncio.sleep(0.05)
        return found

    def _failed(self, reason: str) -> FiammeError:
        last = "".join(agents.lines_of(self._folder / LOG)[-1:]).strip() or "nothing"
        return FiammeError(
            f"the demo failed: {reason}; the agents last said: {last}. "
            f"With --keep-in FOLDER, the rest is in {LOG}"
        )
