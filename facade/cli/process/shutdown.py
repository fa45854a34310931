"""Shut down on a signal: drain first, then cancel, and exit even if a handler will not stop."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from fiamme.protocols.calendar.durations import format_duration

log = logging.getLogger("fiamme")

CLOSING_SECONDS = 10.0
"""The time after the grace period to close handlers, lifespans, the outbox and the ledger."""
FORCED_SECONDS = 5.0


class Stopper:
    """Stops `fiamme run`. It works even while a handler blocks the event loop."""

    def __init__(self, task: asyncio.Task[Any], grace: float) -> None:
        self.ready = False
        """Whether the agents have started. Before that, a stop cancels the start."""
        self.requested = asyncio.Event()
        self._task, self._grace = task, grace
        self._stopping = False

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._on_signal(signal.Signals(number).name))
        os.register_at_fork(after_in_child=_restore_signals)

    def stop(self, why: str) -> None:
        if not self._stopping:
            self._stopping = True
            after(self._grace + CLOSING_SECONDS, lambda: force_exit(1))
            self._in_loop(lambda: self._drain(why))

    def _on_signal(self, name: str) -> None:
        if self._stopping:
            after(FORCED_SECONDS, lambda: force_exit(1))
            self._in_loop(self._cancel)
        else:
            self.stop(name)

    def _drain(self, why: str) -> None:
        grace = format_duration(self._grace)
        log.info("stopping (%s): handlers have %s to finish; Ctrl-C cancels them", why, grace)
        self.requested.set()
        if not self.ready:
            self._task.cancel()

    def _cancel(self) -> None:
        log.info("cancelling the handlers; their messages will be handled again")
        self._task.cancel()

    def _in_loop(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is already closed
            self._task.get_loop().call_soon_threadsafe(callback)


def _restore_signals() -> None:
    """A child that a step forks, as `multiprocessing` does, must end when it is told to."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Ctrl-C reaches the whole process group, and the step has the grace time to finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def stop_event() -> asyncio.Event:
    """An event that SIGINT or SIGTERM sets."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def after(seconds: float, callback: Callable[[], object]) -> None:
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), callback)
    timer.daemon = True
    timer.start()


def force_exit(status: int) -> NoReturn:
    log.warning("exiting, although some code would not stop; unfinished messages are kept")
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


def end_tasks(loop: asyncio.AbstractEventLoop) -> bool:
    """Cancel all tasks and say whether they ended. `asyncio.run` could wait for ever instead."""
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        if loop.run_until_complete(asyncio.wait(tasks, timeout=0.5))[1]:
            return False
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()
    return True


def exit_despite_threads(status: int) -> None:
    """Force the exit if a handler left a thread running, because Python would wait for it."""
    threads = [t for t in threading.enumerate() if not (t.daemon or t is threading.main_thread())]
    after(
        FORCED_SECONDS, lambda: any(thread.is_alive() for thread in threads) and force_exit(status)
    )
