"""`ctx.db.fetch`: users' queries, on read-only connections that Fiamme's own work never needs."""

import asyncio
import sqlite3
from collections import defaultdict
from typing import TYPE_CHECKING, Any, cast

import aiosqlite

from fiamme.bus.background import unawaited
from fiamme.protocols.errors import UsageError
from fiamme.protocols.settings.addresses import is_postgres

from .database import Crowded, Unavailable
from .ledger import Ledger
from .readers import Readers
from .transaction import Transaction
from .user_sql import Statement, for_sqlite

if TYPE_CHECKING:
    from .postgres import Postgres

POSTGRES_CONNECTIONS = 8
SQLITE_CONNECTIONS = 4
"""For each agent. No time limit ends a query there, so one agent must not take them all."""
INTERRUPT_SECONDS = 0.05

_READS_ONLY = "ctx.db.fetch only reads; write with ctx.db.stage, which commits with the handler"

Rows = list[dict[str, Any]]


class UserReads:
    def __init__(self, ledger: Ledger) -> None:
        self._pool = (_PostgresPool if is_postgres(ledger.location) else _SqlitePool)(ledger)
        self.close = self._pool.close

    async def fetch(self, query: Statement, agent: str) -> Rows:
        try:
            return await self._pool.fetch(query, agent)
        except Exception as error:
            code = getattr(error, "sqlstate", None) or getattr(error, "sqlite_errorname", None)
            if code in ("25006", "SQLITE_READONLY"):
                raise UsageError(_READS_ONLY) from None
            raise


class _PostgresPool:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._readers = Readers(ledger.location, ledger.namespace, POSTGRES_CONNECTIONS)

    async def fetch(self, query: Statement, agent: str) -> Rows:
        """Waits for an outage to end, as writes do, so that the outage costs no attempt."""

        def run(tx: Transaction) -> Rows:
            return cast("Postgres", tx.database).fetch(query.sql, query.params)

        while True:
            try:
                try:
                    return await self._readers.read(run)
                except Crowded:
                    return await self._ledger.read(run)
            except Unavailable:
                if not self._ledger.retry_on_outage:
                    raise
                await asyncio.sleep(0.5)

    async def close(self) -> None:
        await asyncio.to_thread(self._readers.close)


class _SqlitePool:
    def __init__(self, ledger: Ledger) -> None:
        self._path = ledger.location
        self._limits = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(SQLITE_CONNECTIONS)
        )
        self._idle: list[aiosqlite.Connection] = []
        self._connections: list[aiosqlite.Connection] = []
        self._queries: dict[asyncio.Task[Rows], asyncio.Event] = {}
        """Each running query, and the event that interrupts it."""

    async def fetch(self, query: Statement, agent: str) -> Rows:
        # Cancelling a caller does not stop its SQL, so a task keeps the connection until that ends.
        await self._limits[agent].acquire()
        abandoned = asyncio.Event()
        task = unawaited(asyncio.create_task(self._run(query, agent, abandoned)))
        self._queries[task] = abandoned
        task.add_done_callback(self._queries.pop)
        try:
            return await asyncio.shield(task)
        finally:
            abandoned.set()

    async def close(self) -> None:
        while self._queries:
            for abandoned in self._queries.values():
                abandoned.set()
            await asyncio.wait(self._queries)
        for connection in self._connections:
            await connection.close()

    async def _run(self, query: Statement, agent: str, abandoned: asyncio.Event) -> Rows:
        try:
            connection = self._idle.pop() if self._idle else await self._connect()
            interrupter = asyncio.create_task(_interrupt(connection, abandoned))
            try:
                rows = await connection.execute_fetchall(query.sql, for_sqlite(query.params))
            finally:
                interrupter.cancel()
                self._idle.append(connection)
        finally:
            self._limits[agent].release()
        return [dict(row) for row in rows]

    async def _connect(self) -> aiosqlite.Connection:
        connection = await aiosqlite.connect(self._path, isolation_level=None)
        self._connections.append(connection)
        connection.row_factory = sqlite3.Row
        await connection.execute("PRAGMA query_only = ON")
        return connection


async def _interrupt(connection: aiosqlite.Connection, abandoned: asyncio.Event) -> None:
    await abandoned.wait()
    while True:  # an interrupt does nothing to a query that has not yet begun
        await connection.interrupt()
        await asyncio.sleep(INTERRUPT_SECONDS)
