"""`once`: do something a single time, with a ledger and no broker."""

import contextlib
import inspect
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from os import PathLike
from typing import Any, Literal, TypeVar, cast

from fiamme.bus.config import Project, load_project
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.once import SyncLedger, open_sync_ledger, resume_command
from fiamme.bus.store import runs
from fiamme.bus.store.effects import State
from fiamme.bus.store.incidents import Incident
from fiamme.bus.store.runs import Process, Standing
from fiamme.protocols.calendar.periods import period_at
from fiamme.protocols.codec.payloads import decode_result, encode_result
from fiamme.protocols.errors import FiammeError, InDoubt, LedgerError, UsageError
from fiamme.protocols.text import describe_error, printable
from fiamme.protocols.wire.envelope import check_key

from .handler import is_async
from .invoking import result_type

log = logging.getLogger("fiamme")

T = TypeVar("T")

RECORD_WAIT_SECONDS = 60.0
_NOT_ASYNC = "once cannot await; pass a plain function, or use ctx.effect in a handler"

_within: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("fiamme_once", default=())


class Job:
    """A key and its period: checked, and fixed at the moment of asking."""

    def __init__(self, project: Project, key: object, period: str | None) -> None:
        if (text := check_key(key)) is None:
            raise UsageError("once needs a key: the name of the work, such as 'nightly'")
        settings = project.settings
        self.project, self.key = project, printable(text, 10_000)
        self.period = ""
        if period is not None:
            now = period_at(period, time.time(), settings.timezone, settings.day_starts)
            self.period = now.label

    def __str__(self) -> str:
        return runs.describe(self.key, self.period)

    def begin(self, book: SyncLedger, *, retry: bool) -> Standing:
        lease = self.project.settings.worker.lease
        return book.write(lambda tx: runs.begin(tx, self.key, self.period, lease, retry=retry))


class Turn:
    """The run that this process owns. It keeps the lease until `end`."""

    def __init__(self, job: Job, book: SyncLedger, standing: Standing) -> None:
        self._job, self._book, self._run = job, book, standing.run
        self._lease = job.project.settings.worker.lease
        self._command: Process | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._keep_beating, name="fiamme-once", daemon=True).start()

    def started(self, pid: int) -> None:
        """Record the command's process, which could outlive this one."""
        self._command = Process.local(pid)
        self._beat()

    def end(self, state: State, *, result: bytes | None = None, cause: str = "") -> Incident | None:
        self._ended.set()
        deadline = time.monotonic() + RECORD_WAIT_SECONDS
        while True:
            try:
                return self._book.write(
                    lambda tx: runs.end(tx, self._job.key, self._run, state, result, cause)
                )
            except Unavailable as error:
                if time.monotonic() > deadline:
                    raise LedgerError(
                        f"{self._job} has ended, but that is not recorded, so it will be in doubt: "
                        f"{error}"
                    ) from None
                time.sleep(0.5)

    def _keep_beating(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the caller's
        while not self._ended.wait(self._lease / 4):
            self._beat()

    def _beat(self) -> None:
        def renew(tx: Transaction) -> None:
            if not self._ended.is_set():
                runs.beat(tx, self._lease, self._command)

        with contextlib.suppress(FiammeError):  # `end` will meet it too, if it lasts
            if not self._ended.is_set():
                self._book.write(renew)


def once(
    key: str | int,
    fn: Callable[[], T],
    *,
    period: Literal["hour", "day", "week"] | None = None,
    retry_failed: bool = False,
    not_done_on: type[BaseException] | Iterable[type[BaseException]] = (),
    returns: object = None,
    ledger: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | None = None,
) -> T:
    """Call `fn()` once for `key`, or once in each `period`. A repeat gets the stored result.

    A caller that finds it running waits for that result. If `fn` raises anything that is not in
    `not_done_on`, or its process is killed, it may have acted: later calls raise `InDoubt` until
    a person settles it, unless `retry_failed` is set.
    """
    _check_function(fn)
    harmless = tuple(not_done_on) if isinstance(not_done_on, Iterable) else (not_done_on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in harmless):
        raise UsageError("not_done_on= takes exception classes, such as ConnectionRefusedError")
    job, annotation = Job(load_project(None, ledger, config), key, period), result_type(fn, returns)
    with open_sync_ledger(job.project) as book:
        if (book.location, job.key) in _within.get():
            raise UsageError(f"once({job.key!r}) is called inside itself; give each its own key")
        pause = 0.01
        while (standing := job.begin(book, retry=retry_failed)).action == "running":
            time.sleep(pause := min(pause * 1.5, 0.5))
        if standing.incident:
            command = resume_command(job.project, book.location, standing.incident.id)
            raise InDoubt(
                f"{standing.incident.reason}; find out, then run `{command} --happened` "
                "or the same with --not-happened"
            )
        if standing.action == "done":
            return cast(T, _thaw(standing.run.result, annotation))
        turn = Turn(job, book, standing)
        token = _within.set((*_within.get(), (book.location, job.key)))
        try:
            result = fn()
        except BaseException as error:
            state: State = "not_done" if isinstance(error, harmless) else "unknown"
            turn.end(state, cause=f"it raised {describe_error(error)}")
            raise
        finally:
            _within.reset(token)
        if inspect.iscoroutine(result):
            result.close()
            turn.end("not_done")
            raise UsageError(_NOT_ASYNC)
        turn.end("done", result=_freeze(job, result, annotation))
        return result


def _check_function(fn: object) -> None:
    if inspect.iscoroutine(fn):
        fn.close()
    if inspect.iscoroutine(fn) or is_async(fn):
        raise UsageError(_NOT_ASYNC)
    if not callable(fn):
        raise UsageError("once takes the function, not its result: write once(key, lambda: fn(x))")
    try:
        inspect.signature(fn).bind()
    except TypeError:
        raise UsageError("once passes no arguments; write once(key, lambda: fn(x))") from None
    except ValueError:
        pass  # a built-in with no signature


def _freeze(job: Job, result: object, annotation: object) -> bytes | None:
    for form in (annotation, Any):
        with contextlib.suppress(UsageError):
            return encode_result(result, form)
    log.warning(
        "%s is done, but its %s result cannot be stored, so a repeat will get None; "
        "return plain data, or name the type with returns=",
        job,
        type(result).__name__,
    )
    return None


def _thaw(stored: bytes | None, annotation: object) -> Any:
    if stored is None:
        return None
    try:
        return decode_result(stored, annotation)
    except FiammeError:
        return decode_result(stored, Any)  # it was stored under another type
