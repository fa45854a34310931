"""Owning long-lived tasks, and the two other things that asyncio leaves to its user."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

log = logging.getLogger("fiamme")

F = TypeVar("F", bound=asyncio.Future[Any])


class Background:
    """An anyio task group that any task may open, add to or close.

    The group lives in a task of its own, because a fixture or a web lifespan may enter a `Bus` in
    one task and leave it in another. An error in a member goes to `on_failure`, not to the others.
    """

    def __init__(self, on_failure: Callable[[Exception], None] | None = None) -> None:
        self._on_failure = on_failure or _log_failure
        self._group: TaskGroup | None = None
        self._host: asyncio.Task[None] | None = None

    async def open(self) -> None:
        opened = asyncio.Event()

        async def host() -> None:
            async with anyio.create_task_group() as self._group:
                opened.set()
                await anyio.sleep_forever()

        self._host = asyncio.create_task(host(), name="fiamme background")
        await opened.wait()

    def start(self, function: Callable[[], Awaitable[object]], name: str) -> anyio.CancelScope:
        """Returns a scope that cancels this task alone. A closed group starts nothing."""
        # Once sniffio is installed, anyio finds its backend only inside a task, and not in a timer.
        scope = type(self._group.cancel_scope)() if self._group else anyio.CancelScope()

        async def run() -> None:
            with scope:
                try:
                    await function()
                except Exception as error:
                    self._on_failure(error)

        def spawn() -> None:
            if self._group and self._host and not self._host.done():
                self._group.start_soon(run, name=f"fiamme {name}")

        async def spawn_from_a_task() -> None:
            spawn()

        if asyncio.current_task():
            spawn()
        else:
            unawaited(asyncio.create_task(spawn_from_a_task()))
        return scope

    async def close(self) -> None:
        """Cancel every task, and wait until all have ended."""
        host, self._host = self._host, None
        if host:
            host.cancel()
            await asyncio.wait([host])


def unawaited(future: F) -> F:
    """Keep asyncio from logging the error of a future that nobody will await."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


async def shielded(cleanup: Callable[[], Awaitable[None]]) -> None:
    """Run a clean-up even inside a cancelled anyio scope, where every await would raise."""
    with anyio.CancelScope(shield=True):
        await cleanup()


def _log_failure(error: Exception) -> None:
    log.error("a background task failed", exc_info=error)
