"""`bus.stage`: an outbox row in a transaction that the user runs, on the user's own connection."""

import inspect
import sqlite3
from typing import Any

from fiamme.protocols.addresses import is_postgres
from fiamme.protocols.errors import UsageError
from fiamme.protocols.secrets import redact

from ..broker.outgoing import Outgoing
from .ledger import Ledger
from .queries import PARAMETER, queries
from .user_sql import to_pyformat

# Before these, a checkpoint that overlaps another connection's write can corrupt the file.
_SAFE_SQLITE = sqlite3.sqlite_version_info >= (3, 51, 3)


async def stage(connection: Any, ledger: Ledger, message: Outgoing) -> None:
    """The row is written only if the connection's database holds this very ledger."""
    sql = ledger.translate(queries()["stage"].sql)
    params = {
        "session": message.session,
        "subject": message.subject,
        "headers": message.headers,
        "body": message.body,
        "ledger": ledger.id,
    }
    library = _library(connection)
    try:
        if not (is_postgres(ledger.location) or _SAFE_SQLITE or library in ("asyncpg", "psycopg")):
            await _execute(library, connection, "PRAGMA wal_autocheckpoint = 0", {})
        written = await _execute(library, connection, sql, params)
    except Exception as error:
        text = str(error).lower()
        if "no such table" not in text and "does not exist" not in text and "syntax" not in text:
            raise
        written = 0
    if written != 1:
        raise UsageError(
            "bus.stage needs a connection to the ledger's own database, "
            f"{redact(ledger.location)}; connect to that, or set the ledger to your database"
        )


def _library(connection: object) -> str:
    for kind in type(connection).__mro__:
        library = kind.__module__.partition(".")[0]
        if library in ("sqlite3", "aiosqlite", "asyncpg", "psycopg", "sqlalchemy"):
            if "Pool" in kind.__name__.removesuffix("PoolConnectionProxy"):
                break
            if hasattr(connection, "execute"):
                return library
    raise UsageError(
        f"bus.stage cannot use a {type(connection).__name__}; pass the connection or session of "
        "your open transaction, from sqlite3, aiosqlite, asyncpg, psycopg or SQLAlchemy"
    )


async def _execute(library: str, connection: Any, sql: str, params: dict[str, Any]) -> int:
    if library == "asyncpg":
        names = PARAMETER.findall(sql)
        numbered = PARAMETER.sub(lambda match: f"${names.index(match[1]) + 1}", sql)
        status = await connection.execute(numbered, *(params[name] for name in names))
        return int(status.split()[-1])
    statement: Any = to_pyformat(sql) if library == "psycopg" else sql
    if library == "sqlalchemy":
        from sqlalchemy import text

        statement = text(sql)
    cursor = connection.execute(statement, params)
    cursor = await cursor if inspect.isawaitable(cursor) else cursor
    count = int(cursor.rowcount)
    if cursor is not connection and inspect.isawaitable(closing := cursor.close()):
        await closing
    return count
