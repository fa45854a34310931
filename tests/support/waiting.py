"""Waiting for a condition instead of sleeping."""

import asyncio
import inspect
import time


def wait_until(predicate, timeout=30):
    """Call `predicate` until it returns something truthy, and return that."""
    pauses = _pauses(predicate, timeout)
    while not (value := predicate()):
        time.sleep(next(pauses))
    if inspect.isawaitable(value):
        raise TypeError("wait_until cannot await a predicate: use `await eventually(...)`")
    return value


async def eventually(predicate, timeout=30):
    """Like `wait_until`, for async code. The predicate may return an awaitable."""
    pauses = _pauses(predicate, timeout)
    while True:
        value = predicate()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        await asyncio.sleep(next(pauses))


def _pauses(predicate, timeout):
    deadline, pause = time.monotonic() + timeout, 0.005
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 1.5, 0.1)
    name = getattr(predicate, "__qualname__", predicate)
    raise AssertionError(f"{name} was still false after {timeout} s")
