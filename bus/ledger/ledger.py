"""Group commit: whatever has queued while one transaction ran shares the next."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextvars import Context
from typing import Any, TypeVar

from fiamme.bus.background import unawaited
from fiamme.protocols.errors import LedgerError
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres

from .database import Crowded, Damaged, Unavailable
from .lanes import Lanes
from .migrations import connect, migrate
from .readers import Readers
from .transaction import Event, Transaction, read, touch
from .writer import Outcome, Owner, Request, Writer

log = logging.getLogger("fiamme")

T = TypeVar("T")
R = TypeVar("R")

READERS = 4
LAZY_SECONDS = 0.05
BEAT_SILENCE_SECONDS = 2.0


class Ledger:
    def __init__(self, location: str, namespace: str, owner: Owner | None = None) -> None:
        self.location, self.namespace = location, namespace
        self.id = ""
        self._owner = owner
        self.on_events: Callable[[list[Event]], None] = lambda events: None
        self.on_damage: Callable[[Damaged], None] = lambda error: None
        self._database = connect(location, namespace)
        self._writer = Writer(self._database, location, owner)
        self._lanes = Lanes(self._new_writer, self._finish, self._write_nothing, self._enqueue)
        self._beater: Writer | None = None
        self._late_beat: asyncio.Future[None] | None = None
        self._readers = Readers(location, namespace, READERS)
        self._queue: list[Request] = []
        self._committing: asyncio.Task[None] | None = None
        self._lazy: asyncio.TimerHandle | None = None
        self._urgent = False
        self._closed = False

    async def open(self, *, verify: bool = False) -> None:
        self.id = await self._writer.call(
            lambda: migrate(self._database, self.location, verify=verify)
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
        for writer in (self._writer, *self._lanes.writers):
            writer.database.retry_on_outage = retry

    async def drain(self) -> None:
        """Wait for every write so far to end."""
        await self._lanes.drain()
        if self._beater:
            await self._beater.call(lambda: None)
        self._start()
        if self._committing:
            await asyncio.wait([self._committing])

    async def close(self) -> None:
        self.retry_on_outage = False
        await self.drain()
        self._closed = True
        await self._writer.call(self._readers.close)
        for writer in filter(None, (*self._lanes.writers, self._beater, self._writer)):
            await writer.close()

    def submit(
        self,
        operation: Callable[[Transaction, list[T]], list[R]],
        item: T,
        *,
        lazy: bool = False,
        provisional: bool = False,
        lane: str | None = None,
        optional: bool = False,
        alone: bool = False,
    ) -> asyncio.Future[R]:
        """Resolves once the write is durable. Cancelling the future does not stop the write.

        A lazy write waits a moment, so that it can share another write's commit.
        A provisional write survives a crash at once, and a power cut once `synced` has resolved.
        Writes commit in order. One that may be slow names a `lane`, and keeps no order. On
        PostgreSQL it then delays no write outside that lane.
        """
        loop = asyncio.get_running_loop()
        done: asyncio.Future[R] = loop.create_future()
        if self._closed:
            done.set_exception(LedgerError("the ledger is closed; use it inside its `async with`"))
            return done
        request = Request(operation, item, done, provisional, optional, alone)
        if lane and self._database.concurrent:
            self._lanes.submit(lane, request)
            return done
        self._queue.append(request)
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

    def write(
        self, logic: Callable[[Transaction], R], *, lane: str | None = None
    ) -> asyncio.Future[R]:
        return self.submit(_each, logic, lane=lane)

    def chore(self, logic: Callable[[Transaction], R]) -> asyncio.Future[R]:
        """Housekeeping, which has a lane of its own. It fails rather than wait out any trouble."""
        return self.submit(_each, logic, lane="(housekeeping)", optional=True)

    def beat(self) -> asyncio.Future[Any]:
        """Let the owner renew its lease. On PostgreSQL that waits for no other write."""
        if not self._database.concurrent:
            return unawaited(self._write_nothing())

        def ended(beat: asyncio.Future[Outcome]) -> None:
            if isinstance(beat.result().results, list):
                self._finish(beat.result())
            elif not self._late_beat or self._late_beat.done():
                # The main connection may work. If not, it logs the outage.
                self._late_beat = unawaited(self._write_nothing())

        self._beater = beater = self._beater or self._new_writer(BEAT_SILENCE_SECONDS)
        beater.database.retry_on_outage = False
        request = Request(_each, lambda tx: None, asyncio.get_running_loop().create_future())
        beat = beater.call(beater.commit, [request])
        beat.add_done_callback(ended)
        return beat

    async def read(self, logic: Callable[[Transaction], R]) -> R:
        """Run `logic` on one snapshot, beside the writer."""
        try:
            return await self._readers.read(logic)
        except Crowded:
            return await self._writer.call(read, self._database, logic)

    def _new_writer(self, silence: float | None = None) -> Writer:
        database = connect(self.location, self.namespace, silence=silence)
        database.migrated, database.retry_on_outage = True, self.retry_on_outage
        return Writer(database, self.location, self._owner)

    def _write_nothing(self) -> asyncio.Future[None]:
        return self.write(lambda tx: None)

    def _enqueue(self, requests: list[Request]) -> None:
        self._queue += requests
        self._start()

    def _start(self) -> None:
        if self._lazy:
            self._lazy.cancel()
            self._lazy = None
        self._urgent = bool(self._queue)
        if self._urgent and not self._committing:
            # The task serves every handler, so it must not inherit the log context of this one.
            self._committing = asyncio.create_task(self._commit_queued(), context=Context())

    async def _commit_queued(self) -> None:
        writer, trouble = self._writer, ""
        try:
            while self._urgent:
                requests, self._queue, self._urgent = self._queue, [], False
                blocked: list[Request] = []
                for outcome in await writer.call(writer.commit_in_order, requests):
                    if isinstance(outcome.results, Unavailable) and self.retry_on_outage:
                        blocked += [each for each in outcome.requests if not each.optional]
                        chores = [each for each in outcome.requests if each.optional]
                        self._finish(outcome._replace(requests=chores))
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

    def _finish(self, outcome: Outcome) -> None:
        requests, results, events = outcome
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
        self.on_events(events)


def _touch(tx: Transaction, waiting: list[None]) -> list[None]:
    touch(tx)
    return waiting


def _each(tx: Transaction, logics: list[Callable[[Transaction], Any]]) -> list[Any]:
    return [logic(tx) for logic in logics]
