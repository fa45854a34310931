"""One background thread for the meter's blocking work."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class EmbedderThread:
    """Runs calls one at a time, so that an embedder need not be thread-safe.

    The thread is a daemon, unlike an executor's. So a download or an embedder that hangs cannot
    keep the process from exiting.
    """

    def __init__(self) -> None:
        self.closed = False
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    async def run(self, function: Callable[..., T], *args: object) -> T:
        if self.closed:
            raise RuntimeError("the meter is closed")
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="fiamme-drift", daemon=True)
            self._thread.start()
        result: Future[T] = Future()
        self._jobs.put((result, partial(function, *args)))
        return await asyncio.wrap_future(result)

    def close(self) -> None:
        self.closed = True
        self._jobs.put(None)

    def _work(self) -> None:
        for result, call in iter(self._jobs.get, None):
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(call())
                except (StopIteration, SystemExit) as error:  # an asyncio task cannot take these
                    result.set_exception(RuntimeError(type(error).__name__))
                except BaseException as error:
                    result.set_exception(error)
