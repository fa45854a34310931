"""A streamed answer that its reader gets while the step is still running."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

from fiamme.bus.background import unawaited

T = TypeVar("T")


class Live(Generic[T]):
    """`record` runs the step, and returns all the stored items. It passes the early ones to `show`.

    It must not show the item that ends the answer. That comes once the step is stored, so that a
    reader cannot act on an answer that a crash would lose.
    """

    def __init__(
        self, record: Callable[[Callable[[T], None]], Coroutine[Any, Any, Sequence[T]]]
    ) -> None:
        self._ready: deque[T] = deque()
        self._shown = 0
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(record(self._show))
        self._task.add_done_callback(lambda _: self._changed.set())
        unawaited(self._task)

    def _show(self, item: T) -> None:
        self._ready.append(item)
        self._shown += 1
        self._changed.set()

    async def started(self) -> None:
        """Wait for the first item. Raises the step's error, if that comes first."""
        try:
            while not (self._ready or self._task.done()):
                self._changed.clear()
                await self._changed.wait()
        except asyncio.CancelledError:
            self._task.cancel()
            raise
        if not self._ready:
            self._task.result()

    async def __aiter__(self) -> AsyncIterator[T]:
        while self._ready or not self._task.done():
            await self.started()
            while self._ready:
                yield self._ready.popleft()
        for item in self._task.result()[self._shown :]:
            yield item

    async def close(self) -> None:
        """A reader that stops early waits for the whole answer, so that a replay has it."""
        reader = asyncio.current_task()
        if reader and reader.cancelling():
            self._task.cancel()
        try:
            await asyncio.wait([self._task])
        finally:
            self._task.cancel()
