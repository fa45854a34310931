"""`once`: do something a single time, with a ledger and no broker."""

import contextlib
import inspect
import logging
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from os import PathLike
from typing import Any, Literal, TypeVar, cast

from fiamme.bus.config import Project, load_project
from fiamme.bus.ledger.blocking import SyncLedger
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.once import open_sync_ledger, resume_command
from fiamme.bus.store import runs
from fiamme.bus.store.effects import EffectState
from fiamme.bus.store.incidents import Incident
from fiamme.bus.store.runs import Process, RunStatus
from fiamme.protocols.calendar.periods import period_at
from fiamme.protocols.codec.results import decode_effect_result
from fiamme.protocols.codec.signatures import result_type
from fiamme.protocols.errors import FiammeError, InDoubt, LedgerError, UsageError
from fiamme.protocols.text import describe_error, printable
from fiamme.protocols.wire.envelope import check_key

from .handler import is_async
from .invoking import ErrorTypes, check_not_done_on, store_effect_result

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

    def begin(self, store: SyncLedger, *, retry: bool) -> RunStatus:
        lease = self.project.settings.worker.lease
        return store.write(lambda tx: runs.begin(tx, self.key, self.period, lease, retry=retry))


class ActiveRun:
    """The run that this process owns. It keeps the lease until `end`."""

    def __init__(self, job: Job, store: SyncLedger, status: RunStatus) -> None:
        self._job, self._store, self._run = job, store, status.run
        self._lease = job.project.settings.worker.lease
        self._command: Process | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._keep_beating, name="fiamme-once", daemon=True).start()

    def started(self, pid: int) -> None:
        """Record the command's process, which could outlive this one."""
        self._command = Process.local(pid)
        self._beat()

    def end(
        self, state: EffectState, *, result: bytes | None = None, cause: str = ""
    ) -> Incident | None:
        self._ended.set()
        deadline = time.monotonic() + RECORD_WAIT_SECONDS
        while True:
            try:
                return self._store.write(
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
        signal.pthread_sigmask(
            signal.SIG_BLOCK, signal.valid_signals()
        )  # they are for the caller's thread
        while not self._ended.wait(self._lease / 4):
            self._beat()

    def _beat(self) -> None:
        def renew(tx: Transaction) -> None:
            if not self._ended.is_set():
                runs.beat(tx, self._lease, self._command)

        with contextlib.suppress(FiammeError):  # `end` reports an outage that lasts
            if not self._ended.is_set():
                self._store.write(renew)


def once(
    key: str | int,
    fn: Callable[[], T],
    *,
    period: Literal["hour", "day", "week"] | None = None,
    retry_failed: bool = False,
    not_done_on: ErrorTypes = (),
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
    harmless = check_not_done_on(not_done_on)
    job, annotation = Job(load_project(None, ledger, config), key, period), result_type(fn, returns)
    with open_sync_ledger(job.project) as store:
        if (store.location, job.key) in _within.get():
            raise UsageError(f"once({job.key!r}) is called inside itself; give each its own key")
        pause = 0.01
        while (status := job.begin(store, retry=retry_failed)).action == "running":
            time.sleep(pause := min(pause * 1.5, 0.5))
        if status.incident:
            command = resume_command(job.project, store.location, status.incident.id)
            raise InDoubt(
                f"{status.incident.reason}; find out, then run `{command} --happened` "
                "or the same with --not-happened"
            )
        if status.action == "done":
            return cast(T, decode_effect_result(status.run.result, annotation))
        run = ActiveRun(job, store, status)
        token = _within.set((*_within.get(), (store.location, job.key)))
        try:
            result = fn()
        except BaseException as error:
            state: EffectState = "not_done" if isinstance(error, harmless) else "unknown"
            run.end(state, cause=f"it raised {describe_error(error)}")
            raise
        finally:
            _within.reset(token)
        if inspect.iscoroutine(result):
            result.close()
            run.end("not_done")
            raise UsageError(_NOT_ASYNC)
        stored, result = store_effect_result(str(job), result, annotation)
        run.end("done", result=stored)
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
