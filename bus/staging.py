"""`bus.stage`: an outbox row in a transaction that the user runs, on the user's own connection."""

import inspect
import os
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from fiamme.bus.ledger.migrations import connect, location_of
from fiamme.bus.ledger.queries import PARAMETER, queries
from fiamme.bus.ledger.user_sql import to_pyformat
from fiamme.protocols.errors import UsageError
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.wire.headers import needs_v2
from fiamme.protocols.wire.outgoing import Outgoing

from .admin import Admin
from .config import Project

# Before this, a checkpoint that overlaps another connection's write can corrupt the file.
_SAFE_SQLITE = sqlite3.sqlite_version_info >= (3, 51, 3)
_DIALECTS = {
    "sqlite3": "sqlite",
    "aiosqlite": "sqlite",
    "asyncpg": "postgresql",
    "psycopg": "postgresql",
}


async def write(
    connection: object,
    project: Project,
    message: Outgoing,
    open_admin: Callable[[], Awaitable[Admin]],
) -> None:
    """The row is written only if the connection's database is the ledger's own."""
    location, theirs = location_of(project), _Theirs(connection)
    database = connect(location, project.settings.namespace)
    table = "fiamme.staged_v2" if needs_v2(message.headers) else "fiamme.staged"

    def translate(sql: str) -> str:
        return database.translate(sql.replace("fiamme.staged", table))

    row = {name: getattr(message, name) for name in ("session", "subject", "headers", "body")}
    if theirs.dialect != ("postgresql" if is_postgres(location) else "sqlite"):
        written = False
    elif is_postgres(location):
        row["ledger"] = (await open_admin()).ledger.id
        written = bool(await theirs.insert(translate(queries()["stage"].sql), row))
    else:
        written = await _in_sqlite(theirs, translate, row | {"file": os.path.realpath(location)})
    if not written:
        raise UsageError(
            "bus.stage needs a connection to the ledger's own database, "
            f"{redact(location)}; connect to that, or set the ledger to your database"
        )


def write_blocking(
    connection: object,
    project: Project,
    message: Outgoing,
    open_admin: Callable[[], Awaitable[Admin]],
) -> None:
    """`write` with no event loop, since Django refuses to work under one. Nothing in it waits."""
    execute = getattr(connection, "execute", None)
    if _library(connection) == "aiosqlite" or inspect.iscoroutinefunction(execute):
        raise UsageError("SyncBus.stage cannot use an async connection; use `await Bus.stage`")
    with suppress(StopIteration):
        write(connection, project, message, open_admin).send(None)
        raise UsageError("SyncBus.stage needs a connection whose calls block; use `Bus.stage`")


async def _in_sqlite(
    theirs: "_Theirs", translate: Callable[[str], str], row: dict[str, Any]
) -> bool:
    """The caller may hold the file's write lock, so nothing here opens another connection."""
    insert = translate(queries()["stage_in_file"].sql)
    written = await theirs.insert(insert, row)
    if written is None and await theirs.finds(queries()["is_this_file"].sql, {"file": row["file"]}):
        await theirs.change(translate(queries()["create_staged"].sql), {})
        written = await theirs.insert(insert, row)
    if written and not _SAFE_SQLITE:
        await theirs.change("PRAGMA wal_autocheckpoint = 0", {})
    return bool(written)


class _Theirs:
    """A user's connection or session, whether its calls block or are awaited."""

    def __init__(self, connection: Any) -> None:
        self._connection, self._library = connection, _library(connection)
        if self._library == "django":
            self.dialect = connection.vendor
        elif self._library == "sqlalchemy":
            bind = connection.get_bind() if hasattr(connection, "get_bind") else connection
            self.dialect = bind.dialect.name
        else:
            self.dialect = _DIALECTS[self._library]

    async def insert(self, sql: str, params: dict[str, Any]) -> int | None:
        """None if the table is not there."""
        try:
            return await self.change(sql, params)
        except Exception as error:
            wrapped = error.__cause__ if self._library == "django" else getattr(error, "orig", None)
            cause = wrapped or error
            code = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
            if code == "42P01" or "no such table" in str(cause):
                return None
            if code == "42501":
                raise UsageError(
                    "bus.stage was denied; grant this role USAGE on the ledger's schema, "
                    "SELECT on its table meta and INSERT on staged and staged_v2"
                ) from error
            raise

    async def change(self, sql: str, params: dict[str, Any]) -> int:
        if self._library == "asyncpg":
            names = PARAMETER.findall(sql)
            numbered = PARAMETER.sub(lambda match: f"${names.index(match[1]) + 1}", sql)
            status = await self._connection.execute(numbered, *(params[name] for name in names))
            return int(status.split()[-1])
        cursor = await self._execute(sql, params)
        count = int(cursor.rowcount)
        await self._close(cursor)
        return count

    async def finds(self, sql: str, params: dict[str, Any]) -> bool:
        cursor = await self._execute(sql, params)
        rows = await _result(cursor.fetchall())
        await self._close(cursor)
        return bool(rows)

    async def _execute(self, sql: str, params: dict[str, Any]) -> Any:
        if self._library == "django":
            cursor = self._connection.cursor()
            cursor.execute(PARAMETER.sub("%s", sql), [params[n] for n in PARAMETER.findall(sql)])
            return cursor
        statement: Any = to_pyformat(sql) if self._library == "psycopg" else sql
        if self._library == "sqlalchemy":
            from sqlalchemy import text

            statement = text(sql)
        return await _result(self._connection.execute(statement, params))

    async def _close(self, cursor: Any) -> None:
        if cursor is not self._connection:
            await _result(cursor.close())


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _library(connection: object) -> str:
    for kind in type(connection).__mro__:
        library = kind.__module__.partition(".")[0]
        if library == "django" and hasattr(connection, "vendor"):
            return library
        if library in (*_DIALECTS, "sqlalchemy"):
            if "Pool" in kind.__name__.removesuffix("PoolConnectionProxy"):
                break
            if hasattr(connection, "execute"):
                return library
    raise UsageError(
        f"bus.stage cannot use a {type(connection).__name__}; pass the connection or session of "
        "your open transaction, from sqlite3, aiosqlite, asyncpg, psycopg, SQLAlchemy or Django"
    )
