"""The demo's processes: `fiamme run`, started and killed for real."""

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
PATIENCE_SECONDS = 60.0
STOP_SECONDS = 5.0


class Stage:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._living: dict[Process, str] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in self._living:
                with contextlib.suppress(ProcessLookupError):
                    process.send_signal(number)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STOP_SECONDS):
                    await asyncio.gather(*(process.wait() for process in self._living))
                return

    async def start(self, *names: str, doomed: bool = False) -> Process:
        with (self._folder / LOG).open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "fiamme", "run"),
                *(f"{agents.__name__}:{name}" for name in names),
                cwd=self._folder,
                env=os.environ | {agents.DOOMED: "1" if doomed else ""},
                stdin=PIPE,
                stdout=PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C is the demo's to act on
            )
        self._living[process] = " and ".join(names)
        return process

    async def kill_at_its_cue(self, process: Process) -> None:
        assert process.stdout
        cue = asyncio.create_task(process.stdout.readline())

        async def heard() -> bool:
            return cue.done() and cue.result().decode().strip() == agents.CUE

        try:
            await self.until(f"the {self._living[process]} to start work", heard)
        finally:
            cue.cancel()
        process.kill()
        await process.wait()
        del self._living[process]

    async def until(self, what: str, look: Callable[[], Awaitable[T | None]]) -> T:
        deadline = asyncio.get_running_loop().time() + PATIENCE_SECONDS
        while not (found := await look()):
            for process, name in self._living.items():
                if process.returncode is not None:
                    raise self._failed(f"the process of {name} ended by itself")
            if asyncio.get_running_loop().time() > deadline:
                raise self._failed(f"it waited {PATIENCE_SECONDS:g} s for {what}")
            await asyncio.sleep(0.05)
        return found

    def _failed(self, reason: str) -> FiammeError:
        last = "".join(agents.lines_of(self._folder / LOG)[-1:]).strip() or "nothing"
        return FiammeError(
            f"the demo failed: {reason}; the agents last said: {last}. "
            f"With --keep-in FOLDER, the rest is in {LOG}"
        )
