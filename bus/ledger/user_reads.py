"""`ctx.db.fetch`: users' queries, on connections that cannot write."""

import asyncio
import sqlite3
from typing import TYPE_CHECKING, Any, cast

import aiosqlite

from fiamme.protocols.addresses import is_postgres
from fiamme.protocols.errors import UsageError

from .ledger import Ledger
from .user_sql import Statement, for_sqlite

if TYPE_CHECKING:
    from .postgres import Postgres

_READS_ONLY = "ctx.db.fetch only reads; write with ctx.db.stage, which commits with the handler"


class UserReads:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._sqlite: asyncio.Task[aiosqlite.Connection] | None = None

    async def fetch(self, query: Statement) -> list[dict[str, Any]]:
        try:
            if is_postgres(self._ledger.location):
                return await self._ledger.read(
                    lambda tx: cast("Postgres", tx.database).fetch(query.sql, query.params)
                )
            self._sqlite = self._sqlite or asyncio.create_task(self._connect())
            connection = await asyncio.shield(self._sqlite)
            rows = await connection.execute_fetchall(query.sql, for_sqlite(query.params))
            return [dict(row) for row in rows]
        except Exception as error:
            code = getattr(error, "sqlstate", None) or getattr(error, "sqlite_errorname", None)
            if code in ("25006", "SQLITE_READONLY"):
                raise UsageError(_READS_ONLY) from None
            if self._sqlite and self._sqlite.done() and self._sqlite.exception():
                self._sqlite = None
            raise

    async def close(self) -> None:
        if self._sqlite:
            await asyncio.wait([self._sqlite])
            if not self._sqlite.exception():
                await self._sqlite.result().interrupt()
                await self._sqlite.result().close()

    async def _connect(self) -> aiosqlite.Connection:
        connection = await aiosqlite.connect(self._ledger.location, isolation_level=None)
        connection.row_factory = sqlite3.Row
        await connection.execute("PRAGMA query_only = ON")
        return connection
