"""Group commit: whatever has queued while one transaction ran shares the next."""

import asyncio
import logging
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from fiamme.bus.store.leases import Lease
from fiamme.protocols.errors import FiammeError, LedgerError
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.text import describe_error

from .database import Damaged, Unavailable
from .migrations import connect, migrate
from .readers import Readers
from .transaction import Transaction

log = logging.getLogger("fiamme")

T = TypeVar("T")
R = TypeVar("R")

Operation = Callable[[Transaction, list[Any]], list[Any]]
"""Takes every queued item of its kind at once, and gives a result for each."""

READERS = 4
LAZY_SECONDS = 0.05


class _Request(Struct):
    operation: Operation
    item: Any
    done: asyncio.Future[Any]
    provisional: bool


class _Outcome(NamedTuple):
    requests: list[_Request]
    results: list[Any] | Exception
    tx: Transaction | None = None


class Ledger:
    def __init__(self, location: str, namespace: str, lease: Lease | None = None) -> None:
        self.location, self.namespace = location, namespace
        self.id = ""
        self.lease = lease
        self.patient = False
        """Whether writes wait for an outage to end, rather than fail."""
        self.on_commit: Callable[[Transaction], None] = lambda tx: None
        self.on_damage: Callable[[Damaged], None] = lambda error: None
        self._database = connect(location, namespace)
        self._database.giving_up.set()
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
        """Where it is, for someone on another host."""
        if is_postgres(self.location):
            return redact(self.location)
        return f"{self.location} on {socket.gethostname()}"

    def translate(self, sql: str) -> str:
        return self._database.translate(sql)

    def wait_out_outages(self, patient: bool) -> None:
        self.patient = patient
        (self._database.giving_up.clear if patient else self._database.giving_up.set)()

    async def close(self) -> None:
        self.wait_out_outages(False)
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

        A lazy one waits a moment for company, instead of costing a commit of its own.
        A provisional one survives a crash, but a power cut only once `synced` says so.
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
        """Resolves once all that has committed is durable, mostly with the next write."""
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
            # It serves every handler, so it must not log in the context of the one that began it.
            self._committing = asyncio.create_task(self._commit_queued(), context=Context())

    async def _commit_queued(self) -> None:
        loop = asyncio.get_running_loop()
        trouble = ""
        try:
            while self._urgent:
                requests, self._queue, self._urgent = self._queue, [], False
                blocked: list[_Request] = []
                for outcome in await loop.run_in_executor(self._writer, self._commit, requests):
                    if isinstance(outcome.results, Unavailable) and self.patient:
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

    def _finish(self, outcome: _Outcome) -> None:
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
            self.on_commit(tx)

    def _commit(self, requests: list[_Request]) -> list[_Outcome]:
        """In the writer's thread. If a group fails, its halves try alone, down to each member."""
        try:
            return [self._transact(requests)]
        except Exception as error:
            self._database.rollback()
            if len(requests) > 1 and not isinstance(error, Unavailable | Damaged):
                half = len(requests) // 2
                return self._commit(requests[:half]) + self._commit(requests[half:])
            return [_Outcome(requests, self._explained(error))]

    def _transact(self, requests: list[_Request]) -> _Outcome:
        database, lease = self._database, self.lease
        groups: dict[Operation, list[_Request]] = {}
        for request in requests:
            groups.setdefault(request.operation, []).append(request)
        sync = not all(request.provisional for request in requests)
        tx = Transaction(
            database, database.begin(write=True, sync=sync), lease.id if lease else None
        )
        if lease:
            lease.renew_if_due(tx)
        results = []
        for operation, members in groups.items():
            results += operation(tx, [member.item for member in members])
        tx.write_outbox()
        database.commit()
        for callback in tx.callbacks:
            callback()
        return _Outcome([member for members in groups.values() for member in members], results, tx)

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
