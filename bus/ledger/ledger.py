"""Group commit: whatever has queued while one transaction ran shares the next."""

import asyncio
import logging
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from fiamme.protocols.errors import FiammeError, LedgerError
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.text import describe_error

from .database import Damaged, Unavailable
from .migrations import connect, migrate
from .readers import Readers
from .transaction import Event, Transaction

log = logging.getLogger("fiamme")

T = TypeVar("T")
R = TypeVar("R")

Operation = Callable[[Transaction, list[Any]], list[Any]]
"""Takes every queued item of its kind at once, and gives a result for each."""

READERS = 4
LAZY_SECONDS = 0.05


class Owner(Protocol):
    """The worker that writes through a ledger."""

    id: str

    def before_write(self, tx: Transaction) -> None: ...


class _Request(Struct):
    operation: Operation
    item: Any
    done: asyncio.Future[Any]
    provisional: bool


class _Committed(NamedTuple):
    requests: list[_Request]
    results: list[Any] | Exception
    tx: Transaction | None = None


class Ledger:
    def __init__(self, location: str, namespace: str, owner: Owner | None = None) -> None:
        self.location, self.namespace = location, namespace
        self.id = ""
        self._owner = owner
        self.on_events: Callable[[list[Event]], None] = lambda events: None
        self.on_damage: Callable[[Damaged], None] = lambda error: None
        self._database = connect(location, namespace)
        self._writer = ThreadPoolExecutor(1, "fiamme-ledger")
        self._readers = Readers(location, namespace, READERS)
        self._queue: list[_Request] = []
        self._committing: asyncio.Task[None] | None = None
        self._lazy: asyncio.TimerHandle | None = None
        self._urgent = False
        self._closed = False

    async def open(self, *, verify: bool = False) -> None:
        self.id = await asyncio.get_running_loop().run_in_executor(
            self._writer, lambda: migrate(self._database, self.location, verify=verify)
        )

    def describe(self) -> str:
        """The ledger's location, in words that make sense on another host."""
        if is_postgres(self.location):
            return redact(self.location)
        return f"{self.location} on {socket.gethostname()}"

    def translate(self, sql: str) -> str:
        return self._database.translate(sql)

    @property
    def retry_on_outage(self) -> bool:
        """Whether writes wait for an outage to end, rather than fail."""
        return self._database.retry_on_outage

    @retry_on_outage.setter
    def retry_on_outage(self, retry: bool) -> None:
        self._database.retry_on_outage = retry

    async def close(self) -> None:
        self.retry_on_outage = False
        self._start()
        if self._committing:
            await asyncio.wait([self._committing])
        self._closed = True
        await asyncio.get_running_loop().run_in_executor(self._writer, self._disconnect)
        self._writer.shutdown()

    def submit(
        self,
        operation: Callable[[Transaction, list[T]], list[R]],
        item: T,
        *,
        lazy: bool = False,
        provisional: bool = False,
    ) -> asyncio.Future[R]:
        """Resolves once the write is durable. Cancelling the future does not stop the write.

        A lazy write waits a moment, so that it can share another write's commit.
        A provisional write survives a crash at once, and a power cut once `synced` has resolved.
        """
        loop = asyncio.get_running_loop()
        done: asyncio.Future[R] = loop.create_future()
        if self._closed:
            done.set_exception(LedgerError("the ledger is closed; use it inside its `async with`"))
            return done
        self._queue.append(_Request(operation, item, done, provisional))
        if not lazy:
            self._start()
        elif not self._lazy:
            self._lazy = loop.call_later(LAZY_SECONDS, self._start)
        return done

    def synced(self) -> asyncio.Future[None]:
        """Resolves once every commit so far is durable. The next write usually makes it so."""
        if not self._database.always_syncs:
            return self.submit(_touch, None, lazy=True)
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        done.set_result(None)
        return done

    def write(self, logic: Callable[[Transaction], R]) -> asyncio.Future[R]:
        return self.submit(_each, logic)

    async def read(self, logic: Callable[[Transaction], R]) -> R:
        """Run `logic` on one snapshot, beside the writer."""
        return await self._readers.read(logic)

    def _disconnect(self) -> None:
        self._readers.close()
        self._database.close()

    def _start(self) -> None:
        if self._lazy:
            self._lazy.cancel()
            self._lazy = None
        self._urgent = bool(self._queue)
        if self._urgent and not self._committing:
            # The task serves every handler, so it must not inherit the log context of this one.
            self._committing = asyncio.create_task(self._commit_queued(), context=Context())

    async def _commit_queued(self) -> None:
        loop = asyncio.get_running_loop()
        trouble = ""
        try:
            while self._urgent:
                requests, self._queue, self._urgent = self._queue, [], False
                blocked: list[_Request] = []
                for outcome in await loop.run_in_executor(self._writer, self._commit, requests):
                    if isinstance(outcome.results, Unavailable) and self.retry_on_outage:
                        blocked += outcome.requests
                        if str(outcome.results) != trouble:
                            trouble = str(outcome.results)
                            log.error("%s. Nothing is lost; work waits until it clears", trouble)
                    else:
                        self._finish(outcome)
                if blocked:
                    self._queue[:0], self._urgent = blocked, True
                    await asyncio.sleep(0.2)
                elif trouble:
                    trouble = ""
                    log.warning("the ledger can be written again")
        finally:
            self._committing = None

    def _finish(self, outcome: _Committed) -> None:
        requests, results, tx = outcome
        if isinstance(results, Exception):
            if isinstance(results, Damaged):
                self.on_damage(results)
            for request in requests:
                if not request.done.done():
                    request.done.set_exception(results)
            return
        for request, result in zip(requests, results, strict=True):
            if not request.done.done():
                request.done.set_result(result)
        if tx:
            self.on_events(tx.events)

    def _commit(self, requests: list[_Request]) -> list[_Committed]:
        """Runs in the writer's thread. A group that fails is halved until the culprit is alone."""
        try:
            return [self._transact(requests)]
        except Exception as error:
            self._database.rollback()
            if len(requests) > 1 and not isinstance(error, Unavailable | Damaged):
                half = len(requests) // 2
                return self._commit(requests[:half]) + self._commit(requests[half:])
            return [_Committed(requests, self._explained(error))]

    def _transact(self, requests: list[_Request]) -> _Committed:
        database, owner = self._database, self._owner
        groups: dict[Operation, list[_Request]] = {}
        for request in requests:
            groups.setdefault(request.operation, []).append(request)
        sync = not all(request.provisional for request in requests)
        now = database.begin(write=True, sync=sync)
        tx = Transaction(database, now, owner.id if owner else None)
        if owner:
            owner.before_write(tx)
        results = []
        for operation, members in groups.items():
            results += operation(tx, [member.item for member in members])
        tx.commit()
        return _Committed(
            [member for members in groups.values() for member in members], results, tx
        )

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, FiammeError):
            return error
        explained = LedgerError(
            f"the ledger {redact(self.location)} refused a write: {describe_error(error)}"
        )
        explained.__cause__ = error
        return explained


def _touch(tx: Transaction, waiting: list[None]) -> list[None]:
    tx.allocate(1)  # a commit that changes nothing syncs nothing
    return waiting


def _each(tx: Transaction, logics: list[Callable[[Transaction], Any]]) -> list[Any]:
    return [logic(tx) for logic in logics]
