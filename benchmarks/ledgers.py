"""The harness's own SQL. It makes a large ledger by copying a real row under fresh ids."""

import asyncio
import os
import sqlite3
import time
from contextlib import closing

import psycopg

from .processes import Contender

DAY = 86400
OLDEST, NEWEST = 6 * DAY, 2 * DAY
"""The ages of copied history, within the default retention."""
POLL_SECONDS = 0.25


class Sql:
    """Statements name Fiamme's tables as `fiamme.x`, on both databases."""

    def __init__(self, location: str) -> None:
        self._location = location
        self.is_postgres = "://" in location

    def run(self, *statements: str) -> list[tuple]:
        """Gives the rows of the last statement."""
        prefix = "fiamme_ledger." if self.is_postgres else "fiamme__"
        if self.is_postgres:
            connection = psycopg.connect(self._location, autocommit=True)
        else:
            connection = sqlite3.connect(self._location, isolation_level=None, timeout=60)
        with closing(connection):
            for statement in statements:
                cursor = connection.execute(statement.replace("fiamme.", prefix))
            return cursor.fetchall() if cursor.description else []

    def count(self, rows: str) -> int:
        return self.run(f"SELECT count(*) FROM {rows}")[0][0]

    async def wait_for_count(self, rows: str, count: int, worker: Contender) -> None:
        while await asyncio.to_thread(self.count, rows) != count:
            worker.check_alive()
            await asyncio.sleep(POLL_SECONDS)

    def columns(self, table: str) -> list[str]:
        if self.is_postgres:
            query = f"""SELECT attname FROM pg_attribute
                WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped
                ORDER BY attnum"""
        else:
            query = f"SELECT name FROM pragma_table_info('{table}')"
        return [name for (name,) in self.run(query)]

    def copy_a_row(self, table: str, copies: int, changed: dict[str, str]) -> None:
        """`changed` has SQL for some columns, in which `n` counts the copies. No worker may run."""
        values = ", ".join(changed.get(name, f'model."{name}"') for name in self.columns(table))
        insert = f"""
            WITH RECURSIVE numbers (n) AS (
                SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {copies})
            INSERT INTO {table} SELECT {values}
            FROM (SELECT * FROM {table} LIMIT 1) AS model CROSS JOIN numbers"""
        if self.is_postgres:
            self.run(insert, f"VACUUM ANALYZE {table}", "CHECKPOINT")  # as the server would soon
        else:
            unlogged = ("PRAGMA journal_mode = OFF", "PRAGMA cache_size = -300000")
            self.run(*unlogged, insert, "PRAGMA journal_mode = WAL")
            os.sync()  # or the trial would pay for writing it out

    def add_delayed(self, copies: int) -> None:
        """The outbox must hold a delayed message. Each copy gets a session of its own."""
        session = "md5(CAST(n AS text))" if self.is_postgres else "lower(hex(randomblob(16)))"
        changed = {"seq": "-n", "session": session, "due": "model.due + n"}
        self.copy_a_row("fiamme.outbox", copies, changed)

    def add_keyed_history(self, copies: int) -> None:
        """SQLite only. The inbox must hold a keyed message, whose id is random throughout."""
        age = f"{time.time() - OLDEST} + n * {(OLDEST - NEWEST) / copies}"
        changed = {
            "seq": "-n",
            "position": f"CAST(({age}) * 1e9 AS integer)",
            **dict.fromkeys(["id", "session"], "lower(hex(randomblob(16)))"),
            "key": "lower(hex(randomblob(18)))",
            **dict.fromkeys(["time", "latest", "kept_from", "started", "finished", "begun"], age),
        }
        for table in ("fiamme.inbox", "fiamme.sessions"):
            self.copy_a_row(table, copies, changed)

    def sqlite_bytes(self) -> int:
        return self.run(
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )[0][0]
