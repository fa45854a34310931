"""Calling a user's function, sync or async, for a step or an effect."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
import typing
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from fiamme.bus.background import unawaited
from fiamme.protocols.codec.payloads import decode_result, encode_result
from fiamme.protocols.errors import FiammeError, UsageError

from .handler import is_async, resolve

ErrorTypes = type[BaseException] | Iterable[type[BaseException]]


def check_not_done_on(given: ErrorTypes) -> tuple[type[BaseException], ...]:
    errors = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in errors):
        raise UsageError("not_done_on= takes exception classes, such as ConnectionRefusedError")
    return errors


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
    """Each call gets a daemon thread. A pool would queue calls, and delay the process's exit."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: asyncio.Future[Any] = unawaited(loop.create_future())

    def run() -> None:
        resolve_with: Callable[[Any], None] = future.set_result
        try:
            outcome = context.run(function, *args)
        except Exception as error:
            resolve_with, outcome = future.set_exception, error
        except BaseException as error:
            resolve_with, outcome = (
                future.set_exception,
                RuntimeError(f"the function raised {error!r}"),
            )
        if isinstance(outcome, StopIteration):  # a future cannot carry one
            outcome = RuntimeError("the function raised StopIteration")
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(resolve_with, outcome)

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


def encode_if_possible(result: object, annotation: object) -> bytes | None:
    """For the result of an act that has happened, which must not fail over its type."""
    for form in (annotation, Any):
        with contextlib.suppress(UsageError):
            return encode_result(result, form)
    return None


def decode_stored(stored: bytes | None, annotation: object) -> Any:
    if stored is None:
        return None
    try:
        return decode_result(stored, annotation)
    except FiammeError:
        return decode_result(stored, Any)  # it came from `check`, or has another type now
