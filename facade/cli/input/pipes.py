"""Reading tasks from a pipe that may pause, without stopping the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Iterable, Iterator

from .task_file import Task

BURST_TASKS = 1024
BURST_BYTES = 4 * 2**20


async def as_they_come(
    tasks: Iterator[Task], *, may_wait: bool
) -> AsyncGenerator[Iterable[Task], None]:
    """Whatever has been read since the last burst. An error comes after the tasks before it."""
    if not may_wait:
        yield tasks
        return
    reader = _Reader(tasks)
    # Not an executor's thread, which an exit would wait for.
    threading.Thread(target=reader.run, name="fiamme-pipe", daemon=True).start()
    ended = False
    while not ended:
        burst, ended = await reader.take()
        yield burst
    if reader.error:
        raise reader.error


class _Reader:
    def __init__(self, tasks: Iterator[Task]) -> None:
        self.error: Exception | None = None
        self._tasks, self._loop = tasks, asyncio.get_running_loop()
        self._burst: list[Task] = []
        self._size = 0
        self._ended = False
        self._news, self._room = asyncio.Event(), threading.Condition()

    def run(self) -> None:
        try:
            for task in self._tasks:
                with self._room:
                    self._room.wait_for(self._has_room)
                    if not self._burst:
                        self._tell()
                    self._burst.append(task)
                    self._size += len(task.body)
        except Exception as error:
            self.error = error
        with self._room:
            self._ended = True
            self._tell()

    async def take(self) -> tuple[list[Task], bool]:
        await self._news.wait()
        self._news.clear()
        with self._room:
            burst, self._burst, self._size = self._burst, [], 0
            self._room.notify()
            return burst, self._ended

    def _has_room(self) -> bool:
        return len(self._burst) < BURST_TASKS and self._size < BURST_BYTES

    def _tell(self) -> None:
        with contextlib.suppress(RuntimeError):  # the load was stopped, and its loop is closed
            self._loop.call_soon_threadsafe(self._news.set)
