"""Calling a user's function, sync or async, for a step or an effect."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
import typing
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fiamme.protocols.errors import UsageError

from .handler import is_async, resolve


def check_callable(kind: str, function: object) -> None:
    if inspect.iscoroutine(function):
        function.close()
    if not callable(function):
        raise UsageError(
            f"ctx.{kind} takes the function and its arguments, not its result: "
            f'write ctx.{kind}("name", fn, arg)'
        )


async def invoke(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    on_abandon: Callable[[asyncio.Future[Any]], None] | None = None,
) -> Any:
    """A thread cannot be cancelled, so `on_abandon` gets the future of one that is left running."""
    if is_async(function):
        result = function(*args)
    else:
        running = _in_thread(function, args)
        try:
            result = await asyncio.shield(running)
        except asyncio.CancelledError:
            if on_abandon:
                on_abandon(running)
            raise
    return await resolved(result)


async def resolved(result: Any) -> Any:
    while inspect.isawaitable(result):
        result = await result
    return result


def _in_thread(function: Callable[..., Any], args: tuple[Any, ...]) -> asyncio.Future[Any]:
    """Its own daemon thread: a pool would queue calls, and keep the process from exiting."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: asyncio.Future[Any] = loop.create_future()
    future.add_done_callback(lambda done: done.exception())

    def run() -> None:
        settle: Callable[[Any], None] = future.set_result
        try:
            outcome = context.run(function, *args)
        except Exception as error:
            settle, outcome = future.set_exception, error
        except BaseException as error:
            settle, outcome = future.set_exception, RuntimeError(f"the function raised {error!r}")
        if isinstance(outcome, StopIteration):  # a future cannot carry one
            outcome = RuntimeError("the function raised StopIteration")
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, outcome)

    threading.Thread(target=run, name="fiamme-step", daemon=True).start()
    return future


def result_type(function: Callable[..., Any], returns: object) -> object:
    """`returns`, else the function's annotation, else Any."""
    if returns is not None:
        return returns
    if isinstance(function, type):
        return function
    try:
        annotation = resolve(inspect.signature(function).return_annotation, function, {})
    except (NameError, TypeError, ValueError, AttributeError, SyntaxError):
        return Any
    if typing.get_origin(annotation) in (Awaitable, Coroutine):
        return typing.get_args(annotation)[-1]
    return annotation
