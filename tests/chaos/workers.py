"""Agents in processes of their own, to be killed, frozen and woken."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

from fiamme import Bus, FiammeError
from fiamme.agents.worker.worker import Options
from fiamme.client import core_of
from tests.support import eventually

ROOT = Path(__file__).parents[2]
PRELOADED = ["fiamme.client", "fiamme.bus.ledger.postgres", "pytest", "tests.chaos.site"]


@cache
def _processes():
    """Forked from a process that has done the imports, so hundreds of starts cost little."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with contextlib.chdir(ROOT):
        forkserver.ensure_running()
    return context


class Worker:
    """Serves `make(world)` for each of `makers`, which are module-level functions.

    `patches` are called in the new process first. At the failpoint `die_at` it kills itself.
    SIGTERM drains it. `folder` is its working folder, and holds its log.
    """

    def __init__(self, folder, world, makers, bus_options, *, patches=(), die_at=None):
        self.folder = folder
        folder.mkdir(parents=True)
        (folder / "log").touch()
        arguments = folder, world, makers, bus_options, patches, die_at
        self._process = _processes().Process(target=_main, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    @property
    def status(self):
        """None while it runs. A negative one is the signal that ended it."""
        return self._process.exitcode

    @property
    def was_ready(self):
        return (self.folder / "ready").exists()

    @property
    def is_frozen(self):
        if not Path("/proc/self").exists():
            return b"T" in subprocess.check_output(["ps", "-o", "state=", "-p", str(self.pid)])
        return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2].startswith("T")

    async def ready(self):
        await eventually(lambda: self.was_ready or self.status is not None, 60)
        assert self.was_ready, self.log
        return self

    async def says(self, text):
        await eventually(lambda: text in self.log or self.status is not None)
        assert text in self.log

    async def ended(self):
        await eventually(lambda: self.status is not None, 60)
        return self.status

    def send(self, number):
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send(signal.SIGKILL)
        self._process.join()

    async def stop(self):
        self.send(signal.SIGTERM)
        return await self.ended()


def _main(folder, world, makers, bus_options, patches, die_at):
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    for patch in patches:
        patch()
    try:
        asyncio.run(_serve([make(world) for make in makers], bus_options, die_at))
    except FiammeError as error:
        sys.exit(f"{type(error).__name__}: {error}")


async def _serve(agents, bus_options, die_at):
    def on_failpoint(name):
        if name == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    loop.add_reader(multiprocessing.parent_process().sentinel, os._exit, 1)  # leave no orphans
    options = Options(on_failpoint=on_failpoint if die_at else None)
    with contextlib.suppress(asyncio.CancelledError):
        async with Bus(**bus_options) as bus, core_of(bus).worker(agents, options) as worker:
            Path("ready").touch()
            await worker.until_finished()
