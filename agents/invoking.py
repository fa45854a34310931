"""Calling a user's function, sync or async, for a step or an effect."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any

from fiamme.bus.background import unawaited
from fiamme.protocols.codec.results import decode_effect_result, encode_effect_result
from fiamme.protocols.errors import UsageError

from .handler import is_async

log = logging.getLogger("fiamme")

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
    try:
        while inspect.isawaitable(result):
            result = await result
    except (SystemExit, KeyboardInterrupt) as error:
        # In a task that the handler started, either would end the event loop.
        raise RuntimeError(f"the function raised {error!r}") from error
    except GeneratorExit as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # or this coroutine is being closed
            raise RuntimeError("the function raised GeneratorExit") from error
        raise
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


def store_effect_result(what: str, result: Any, annotation: object) -> tuple[bytes | None, Any]:
    """Return the stored form of an effect's result, and the value that its caller gets."""
    stored, instead = encode_effect_result(result, annotation)
    if instead is None:
        return stored, decode_effect_result(stored, annotation)
    log.warning(
        "%s is done, but its %s result cannot be stored as it is, so a replay will get %s; "
        "return plain data, or name the type with returns=",
        what,
        type(result).__name__,
        instead,
    )
    return stored, result
