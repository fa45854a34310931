"""Tools that run a sub-agent.

Such a tool must be neither a step nor an effect, or a crash inside the sub-agent would leave it in
doubt, and the sub-agent could not wait for approval. Nothing declares such a tool. So each tool
starts as a step or an effect, which ends early if a sub-agent begins. The tool goes on outside it.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from fiamme.agents.attempt.operations import Operation, inside

_running: ContextVar["ToolRun | None"] = ContextVar("fiamme_tool", default=None)
_DELEGATES = {"fiamme": "this tool runs a sub-agent"}
"""What the step or effect of such a tool stores."""


class ToolRun:
    def __init__(
        self,
        run: Callable[[], Awaitable[Any]],
        is_beside_failure: Callable[[], bool],
        must_finish: Callable[[], bool],
    ) -> None:
        """`must_finish` says whether the tool should put off a cancellation until it ends."""
        self._run, self._must_finish, self._outer = run, must_finish, inside.get()
        self._is_beside_failure, self._caller = is_beside_failure, _running.get()
        self._own: Operation | None = None
        self._task: asyncio.Task[Any] | None = None
        self._put_off: asyncio.CancelledError | None = None
        self._context = contextvars.Context()
        self._delegates = asyncio.get_running_loop().create_future()
        self._released = asyncio.Event()

    def is_beside_failure(self) -> bool:
        """Whether a tool has failed beside this one, or beside one whose sub-agent called it."""
        return self._is_beside_failure() or bool(self._caller and self._caller.is_beside_failure())

    async def through(
        self, record: Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]
    ) -> Any:
        """`record` runs its argument as a step or an effect."""
        try:
            result = await record(self._until_delegating)
            if self._put_off or not (isinstance(result, dict) and result == _DELEGATES):
                return result
            if not self._task:
                return await self._run()
            self._context.run(inside.set, self._outer)
            self._released.set()
            return await self._task
        finally:
            await self._stop()
            if self._put_off:
                raise self._put_off

    async def _until_delegating(self) -> Any:
        async def run() -> Any:
            _running.set(self)
            return await self._run()

        self._own, self._context = inside.get(), contextvars.copy_context()
        self._task = asyncio.create_task(run(), context=self._context)
        while not (self._task.done() or self._delegates.done()):
            try:
                await asyncio.wait([self._task, self._delegates], return_when="FIRST_COMPLETED")
            except asyncio.CancelledError as cancellation:
                if not self._must_finish():
                    await self._stop()
                    raise
                self._put_off = cancellation
        return self._task.result() if self._task.done() else _DELEGATES

    async def _stop(self) -> None:
        if self._task and self._task.cancel():
            await asyncio.wait([self._task])
            with contextlib.suppress(BaseException):
                self._task.result()

    @contextlib.asynccontextmanager
    async def _left(self) -> AsyncIterator[None]:
        if not self._delegates.done():
            self._delegates.set_result(None)
        await self._released.wait()
        token = inside.set(self._outer)
        try:
            yield
        finally:
            inside.reset(token)


def outside_tool() -> contextlib.AbstractAsyncContextManager[None]:
    """Surrounds all that an agent records. If a tool has started that agent, the tool steps out."""
    tool = _running.get()
    if tool and inside.get() == tool._own and tool._task and not tool._task.done():
        return tool._left()
    return contextlib.nullcontext()
