"""An open `Bus` in a thread of its own, which any other thread can call."""

import asyncio
import os
import selectors
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

from fiamme.protocols.errors import UsageError

from .client import Bus

T = TypeVar("T")

_all: WeakSet["BusThread"] = WeakSet()
_inherited: list["OpenBus"] = []
"""A parent's connections, which its forked child must neither use nor finalise."""


class OpenBus:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._closing = bus, asyncio.Event()
        self._lock, self._closed = threading.Lock(), False
        opened: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(target=self._run, args=[opened], name="fiamme", daemon=True)
        self._thread.start()
        self._loop = opened.result()

    def _run(self, opened: Future[asyncio.AbstractEventLoop]) -> None:
        async def stay_open() -> None:
            async with self._bus:
                opened.set_result(asyncio.get_running_loop())
                await self._closing.wait()

        try:
            with asyncio.Runner(loop_factory=_new_loop) as runner:
                runner.run(stay_open())
        except BaseException as error:
            if opened.done():
                raise
            opened.set_exception(error)

    def call(self, function: Callable[[Bus], Coroutine[Any, Any, T]]) -> T:
        """The coroutine runs in a copy of the caller's context, so it continues their trace."""
        closed = UsageError("this SyncBus was closed during the call; close it after its users")
        with self._lock:  # a call that is queued after `close` would never end
            if self._closed:
                raise closed
            future = asyncio.run_coroutine_threadsafe(function(self._bus), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise closed from None
        finally:
            future.cancel()  # after Ctrl-C

    def close(self, *, wait: bool) -> None:
        with self._lock:
            self._closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        if wait:
            self._thread.join()


def _new_loop() -> asyncio.AbstractEventLoop:
    """A forked child would share an epoll set, and could remove its parent's sockets from it."""
    return asyncio.SelectorEventLoop(selectors.PollSelector())


class BusThread:
    """Opens a bus on first use, and again after `close` or a fork."""

    def __init__(self, make_bus: Callable[[], Bus]) -> None:
        self._make_bus, self._lock = make_bus, threading.Lock()
        self._open: OpenBus | None = None
        self._users: set[object] = set()
        _all.add(self)

    @contextmanager
    def opened(self) -> Iterator[OpenBus]:
        user = object()
        with self._lock:
            self._open = bus = self._open or OpenBus(self._make_bus())
            self._users.add(user)
        try:
            yield bus
        finally:
            self._users.discard(user)

    def close(self, *, wait: bool = True) -> None:
        with self._lock:
            self._close(wait=wait)

    def _close(self, *, wait: bool = True) -> None:
        bus, self._open = self._open, None
        if bus:
            bus.close(wait=wait)

    def close_if_idle(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if not self._users:
                    self._close()
            finally:
                self._lock.release()

    def forget(self) -> None:
        if self._open:
            _inherited.append(self._open)
        self._lock, self._open, self._users = threading.Lock(), None, set()


def _before_fork() -> None:
    """Threads and SQLite connections do not survive a fork, so it is best to have none."""
    for thread in list(_all):
        thread.close_if_idle()


def _in_child() -> None:
    for thread in list(_all):
        thread.forget()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
