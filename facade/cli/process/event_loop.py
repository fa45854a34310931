"""An event loop that outlives `SystemExit` in a task that a handler started."""

import asyncio
import weakref
from collections.abc import Coroutine
from typing import Any

from fiamme.agents.context.current import current_context


def run_until_complete(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, None]) -> None:
    """asyncio stops its loop when any task raises `SystemExit` or `KeyboardInterrupt`.

    If the task is a handler's, the loop goes on, and whatever awaits the task gets the error.
    """
    of_handlers: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()

    def create_task(loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> Any:
        task = asyncio.Task(coro, loop=loop, **options)
        if current_context.get():
            of_handlers.add(task)
        return task

    loop.set_task_factory(create_task)
    running = loop.create_task(main)
    while True:
        try:
            return loop.run_until_complete(running)
        except (SystemExit, KeyboardInterrupt) as error:
            ended = [task for task in of_handlers if task.done() and not task.cancelled()]
            if not any(task.exception() is error for task in ended):
                raise
