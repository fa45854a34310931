"""Read tasks from a pipe without blocking the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Iterable, Iterator

from .task_file import Task

BATCH_TASKS = 1024
BATCH_BYTES = 4 * 2**20


async def read_in_batches(
    tasks: Iterator[Task], *, may_block: bool
) -> AsyncGenerator[Iterable[Task], None]:
    """Yield the tasks read since the last batch. An error is raised after the earlier tasks."""
    if not may_block:
        yield tasks
        return
    reader = _Reader(tasks)
    # A daemon thread, because Python would wait for an executor's thread at exit.
    threading.Thread(target=reader.run, name="fiamme-pipe", daemon=True).start()
    ended = False
    while not ended:
        batch, ended = await reader.take()
        yield batch
    if reader.error:
        raise reader.error


class _Reader:
    def __init__(self, tasks: Iterator[Task]) -> None:
        self.error: Exception | None = None
        self._tasks, self._loop = tasks, asyncio.get_running_loop()
        self._batch: list[Task] = []
        self._size = 0
        self._ended = False
        self._readable, self._condition = asyncio.Event(), threading.Condition()

    def run(self) -> None:
        try:
            for task in self._tasks:
                with self._condition:
                    self._condition.wait_for(self._has_space)
                    if not self._batch:
                        self._wake_consumer()
                    self._batch.append(task)
                    self._size += len(task.body)
        except Exception as error:
            self.error = error
        with self._condition:
            self._ended = True
            self._wake_consumer()

    async def take(self) -> tuple[list[Task], bool]:
        await self._readable.wait()
        self._readable.clear()
        with self._condition:
            batch, self._batch, self._size = self._batch, [], 0
            self._condition.notify()
            return batch, self._ended

    def _has_space(self) -> bool:
        return len(self._batch) < BATCH_TASKS and self._size < BATCH_BYTES

    def _wake_consumer(self) -> None:
        with contextlib.suppress(RuntimeError):  # the load was stopped, and its loop is closed
            self._loop.call_soon_threadsafe(self._readable.set)
