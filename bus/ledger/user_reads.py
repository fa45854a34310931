"""`ctx.db.fetch`: users' queries, on connections that cannot write and that Fiamme never needs."""

import asyncio
import sqlite3
from typing import TYPE_CHECKING, Any, cast

import aiosqlite

from fiamme.protocols.errors import UsageError
from fiamme.protocols.settings.addresses import is_postgres

from .database import Unavailable
from .ledger import Ledger
from .readers import Readers
from .user_sql import Statement, for_sqlite

if TYPE_CHECKING:
    from .postgres import Postgres

POSTGRES_CONNECTIONS = 8

_READS_ONLY = "ctx.db.fetch only reads; write with ctx.db.stage, which commits with the handler"

Rows = list[dict[str, Any]]


class UserReads:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._postgres = Readers(ledger.location, ledger.namespace, POSTGRES_CONNECTIONS)
        self._sqlite: asyncio.Task[aiosqlite.Connection] | None = None

    async def fetch(self, query: Statement) -> Rows:
        try:
            if is_postgres(self._ledger.location):
                return await self._from_postgres(query)
            return await self._from_sqlite(query)
        except Exception as error:
            code = getattr(error, "sqlstate", None) or getattr(error, "sqlite_errorname", None)
            if code in ("25006", "SQLITE_READONLY"):
                raise UsageError(_READS_ONLY) from None
            raise

    async def close(self) -> None:
        if is_postgres(self._ledger.location):
            await asyncio.to_thread(self._postgres.close)
        elif self._sqlite:
            await asyncio.wait([self._sqlite])
            if not self._sqlite.exception():
                await self._sqlite.result().interrupt()
                await self._sqlite.result().close()

    async def _from_postgres(self, query: Statement) -> Rows:
        """An outage is waited out, as it is for writes, so that it costs no attempt."""
        while True:
            try:
                return await self._postgres.read(
                    lambda tx: cast("Postgres", tx.database).fetch(query.sql, query.params)
                )
            except Unavailable:
                if not self._ledger.patient:
                    raise
                await asyncio.sleep(0.5)

    async def _from_sqlite(self, query: Statement) -> Rows:
        if self._sqlite is None or (self._sqlite.done() and self._sqlite.exception()):
            self._sqlite = asyncio.create_task(self._connect())
        connection = await asyncio.shield(self._sqlite)
        rows = await connection.execute_fetchall(query.sql, for_sqlite(query.params))
        return [dict(row) for row in rows]

    async def _connect(self) -> aiosqlite.Connection:
        connection = await aiosqlite.connect(self._ledger.location, isolation_level=None)
        connection.row_factory = sqlite3.Row
        await connection.execute("PRAGMA query_only = ON")
        return connection
