"""A handler's timeout, which does not count time spent waiting for other work."""

import asyncio
import time
from collections.abc import Callable


class Timers:
    """Sets timers on the loop's next turn, so a handler that returns at once never pays for one."""

    def __init__(self) -> None:
        self._pending: list[Callable[[], None]] = []

    def set_soon(self, set_timer: Callable[[], None]) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._set_all)
        self._pending.append(set_timer)

    def _set_all(self) -> None:
        for set_timer in self._pending:
            set_timer()
        self._pending.clear()


class Deadline:
    __slots__ = ("_at", "_left", "_on_expiry", "_timer", "_timers")

    def __init__(self, seconds: float | None, timers: Timers) -> None:
        self._left, self._timers = seconds, timers
        self._at = 0.0
        self._on_expiry: Callable[[], None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def run(self, on_expiry: Callable[[], None]) -> None:
        """Start the clock, or start it again with the time that was left."""
        if self._left is not None:
            self._at, self._on_expiry = time.monotonic() + self._left, on_expiry
            self._timers.set_soon(self._set_timer)

    def pause(self) -> None:
        if self._on_expiry:
            self._left, self._on_expiry = self._at - time.monotonic(), None
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _set_timer(self) -> None:
        if self._on_expiry and not self._timer:
            left = self._at - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(left, self._on_expiry)
