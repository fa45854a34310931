"""Limits on the memory, disk and time of a trial. A trial that passes one is stopped."""

import asyncio
import contextlib
import resource
import shutil
from collections.abc import Awaitable
from pathlib import Path

import psutil

from .processes import Failed
from .rig import Figures, Rig

MEMORY_BYTES = 3 * 10**9
DISK_BYTES = 2 * 10**9
TRIAL_SECONDS = 150
POLL_SECONDS = 1.0


class Caps:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self.peak_memory = self.peak_disk = 0
        if shutil.disk_usage(rig.folder).free < 2 * DISK_BYTES:
            raise Failed(
                f"{rig.folder.parent} needs {2 * DISK_BYTES / 1e9:.0f} GB free; set TMPDIR"
            )
        # Every child inherits this limit, which holds between two polls as well.
        resource.setrlimit(resource.RLIMIT_FSIZE, (DISK_BYTES, DISK_BYTES))

    async def run(self, trial: Awaitable[Figures]) -> Figures:
        task = asyncio.ensure_future(trial)
        try:
            async with asyncio.timeout(TRIAL_SECONDS):
                while not (await asyncio.wait([task], timeout=POLL_SECONDS))[0]:
                    await asyncio.to_thread(self._check)
        except TimeoutError:
            raise Failed(f"stopped after {TRIAL_SECONDS} s") from None
        finally:
            task.cancel()
            await asyncio.wait([task])
        return task.result()

    def _check(self) -> None:
        roots, folders = [psutil.Process()], {self._rig.folder}
        if (server := self._rig.postgres) and server.pid:  # it detaches, and may move its data
            roots.append(psutil.Process(server.pid))
            folders.add(server.data)
        memory = sum(private_bytes(p) for root in roots for p in (root, *root.children(True)))
        disk = sum(map(size, {path for folder in folders for path in folder.rglob("*")}))
        self.peak_memory, self.peak_disk = max(self.peak_memory, memory), max(self.peak_disk, disk)
        if memory > MEMORY_BYTES or disk > DISK_BYTES:
            raise Failed(f"stopped at {memory / 1e9:.1f} GB of memory, {disk / 1e9:.1f} GB of disk")


def private_bytes(process: psutil.Process) -> int:
    """PostgreSQL's processes would each count its shared buffers."""
    with contextlib.suppress(psutil.Error):
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)
    return 0


def size(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size
    return 0
