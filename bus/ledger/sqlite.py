"""The ledger on SQLite, shared by the processes of one host."""

import contextlib
import os
import random
import re
import shutil
import sqlite3
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from fiamme.protocols.errors import LedgerError
from fiamme.protocols.text import describe_error

from .database import LOCK_WAIT_SECONDS, Damaged, Database, Locked, Params, Row, Unavailable
from .queries import INDEX, PARAMETER, TABLE, queries
from .user_sql import Statement, StatementFailed, check_row_count, for_sqlite

CHECKPOINT_SECONDS = 1.0
VERIFY_UP_TO_BYTES = 128 * 2**20

# A batch is one statement, which lets go of the GIL once instead of once a row. It is padded to
# one of a few sizes, so that the statements stay prepared.
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_WORDS = {
    "$ID": "text",
    "$KEY": "INTEGER PRIMARY KEY",
    "$AUTO_KEY": "INTEGER PRIMARY KEY",
    "$BYTES": "blob",
    "$CLUSTERED": "WITHOUT ROWID",
    "$LOCK": "",
    "$SKIP_LOCKED": "",
    "$NOW": "((julianday('now') - 2440587.5) * 86400)",
    "greatest(": "max(",
}
_POSTGRES_ONLY = re.compile(r"\$POSTGRES.*?\$END", re.DOTALL)
_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_CURES = {
    sqlite3.SQLITE_BUSY: "is locked by another process; end its transaction, or wake or end it",
    sqlite3.SQLITE_LOCKED: "is locked",
    sqlite3.SQLITE_PROTOCOL: "is locked",
    sqlite3.SQLITE_FULL: "cannot grow, as the disk is full; free some space",
    sqlite3.SQLITE_IOERR: "cannot be written; check that the disk is not full or failing",
    sqlite3.SQLITE_NOMEM: "ran out of memory",
    sqlite3.SQLITE_READONLY: "is read-only; make it and its folder writable",
    sqlite3.SQLITE_PERM: "is read-only; make it and its folder writable",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened; name a file in a folder that can be written",
}


class Sqlite(Database):
    def __init__(self, path: str, schema: str) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise LedgerError(
                f"this Python has SQLite {sqlite3.sqlite_version}; use one with 3.35 or later"
            )
        super().__init__(schema)
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._checkpointer: sqlite3.Connection | None = None
        self._statements: dict[tuple[str, int], tuple[str, list[str]]] = {}
        self._checkpoint_at = 0.0

    def begin(self, *, write: bool, sync: bool = True, lock_wait: float = 0.0) -> float:
        if write:
            self._checkpoint_if_due()
            self._when_free(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._when_free("BEGIN IMMEDIATE")
        else:
            self._when_free("BEGIN")
            self._when_free("PRAGMA schema_version")  # takes the snapshot, which can be busy
        return time.time()

    def now(self) -> float:
        return time.time()

    def commit(self) -> None:
        self._execute("COMMIT")

    def rollback(self) -> None:
        if self._connection:
            try:
                self._connection.rollback()
            except sqlite3.Error:
                self.close()

    def run(self, query: str, params: Params, batch: Sequence[Row] = ()) -> list[Row]:
        width = len(queries()[query].columns)
        if not width:
            sql, names = self._statement(query, 0)
            return self._execute(sql, [params[name] for name in names])
        rows = []
        for start in range(0, len(batch), _BATCH_SIZES[-1]):
            part = batch[start : start + _BATCH_SIZES[-1]]
            size = _BATCH_SIZES[bisect_left(_BATCH_SIZES, len(part))]
            sql, names = self._statement(query, size)
            values = list(chain.from_iterable(part))
            values += [None] * (width * (size - len(part)))
            values += [params[name] for name in names]
            rows += self._execute(sql, values)
        return rows

    def run_sql(self, sql: str, params: Params) -> list[Row]:
        return self._execute(self.translate(sql), params)

    def change(self, statements: Sequence[Statement], *, alone: bool) -> None:
        connection = self._connection or self._connect()
        for statement in statements:
            try:
                connection.execute(statement.sql, for_sqlite(statement.params)).fetchall()
            except Exception as error:
                # Even SQLITE_CORRUPT is the statement's own: FTS5 raises it for a mistaken delete.
                may_pass = getattr(error, "sqlite_errorcode", 0) & 0xFF in _CURES
                cause = describe_error(error)
                raise StatementFailed(cause, statement.sql, may_pass=may_pass) from None
            if statement.expect_rows is not None:
                check_row_count(statement, self._execute("SELECT changes()")[0][0])

    def script(self, sql: str) -> None:
        for statement in _statements(sql):
            self._execute(statement)

    def translate(self, sql: str) -> str:
        sql = _POSTGRES_ONLY.sub("", sql)
        for word, ours in _WORDS.items():
            sql = sql.replace(word, ours)
        return INDEX.sub(rf"{self.schema}__\1", TABLE.sub(rf"{self.schema}__\1", sql))

    def is_set_up(self) -> bool:
        sql = "SELECT 1 FROM sqlite_master WHERE name = ?"
        return bool(self._when_free(sql, [f"{self.schema}__meta"]))

    def prepare_to_write(self, *, verify: bool) -> None:
        if verify and os.path.getsize(self.path) <= VERIFY_UP_TO_BYTES:
            [(finding,)] = self._when_free("PRAGMA quick_check(1)")
            if finding != "ok":
                raise self._damaged(" ".join(finding.split()))
        if self._when_free("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise LedgerError(f"the ledger {self.path} cannot use WAL; put it on a local disk")

    def close(self) -> None:
        guard = None
        if self._connection and self.refused:
            # The last connection to close checkpoints the file, unless it is a read-only one.
            with contextlib.suppress(sqlite3.Error):
                guard = sqlite3.connect(f"{Path(self.path).absolute().as_uri()}?mode=ro", uri=True)
                guard.execute("PRAGMA schema_version")
        for connection in (self._checkpointer, self._connection, guard):
            if connection:
                with contextlib.suppress(sqlite3.Error):
                    connection.close()
        self._connection = self._checkpointer = None

    def _connect(self) -> sqlite3.Connection:
        with contextlib.suppress(OSError):
            Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        for helper in (f"{self.path}-wal", f"{self.path}-shm"):
            # SQLite gave these files the ledger's mode. They stay read-only after it is mended.
            if os.access(self.path, os.W_OK) and not os.access(helper, os.W_OK):
                with contextlib.suppress(OSError):
                    shutil.copymode(self.path, helper)
        connection = sqlite3.connect(
            self.path,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )
        try:
            for pragma in (
                "synchronous = FULL",
                "fullfsync = ON",
                "wal_autocheckpoint = 0",
                "journal_size_limit = 67108864",
                "foreign_keys = ON",
                "temp_store = MEMORY",
            ):
                connection.execute(f"PRAGMA {pragma}")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _execute(self, sql: str, values: Sequence[object] | Params = ()) -> list[Row]:
        try:
            self._connection = self._connection or self._connect()
            return self._connection.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0)
            if code == sqlite3.SQLITE_CORRUPT_VTAB:  # only users have virtual tables
                raise
            code &= 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self._damaged(str(error)) from None
            if code not in _CURES:
                raise
            if code != sqlite3.SQLITE_BUSY:
                self.close()  # a file that was opened read-only stays so
            kind = Locked if code in _LOCKED else Unavailable
            raise kind(f"the ledger {self.path} {_CURES[code]} ({error})") from None

    def _when_free(self, sql: str, values: Sequence[object] = ()) -> list[Row]:
        """Poll for the lock. SQLite's own wait backs off to 100 ms, so busy rivals starve it."""
        started = time.monotonic()
        while True:
            try:
                return self._execute(sql, values)
            except Locked:
                waited = time.monotonic() - started
                if waited > LOCK_WAIT_SECONDS:
                    raise
                time.sleep(random.uniform(0.0002, 0.001) if waited < 0.5 else 0.01)

    def _checkpoint_if_due(self) -> None:
        """Checkpoint from a second connection, while this one holds the write lock.

        SQLite before 3.51.3 can corrupt a file when a checkpoint overlaps another connection's
        write, and its automatic checkpoints run after the lock is released.
        """
        if time.monotonic() < self._checkpoint_at:
            return
        self._when_free("BEGIN IMMEDIATE")
        try:
            # A failure here will show in the write that follows, if it matters.
            with contextlib.suppress(sqlite3.Error):
                self._checkpointer = self._checkpointer or self._connect()
                self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        finally:
            self.rollback()
        self._checkpoint_at = time.monotonic() + CHECKPOINT_SECONDS

    def _statement(self, query: str, size: int) -> tuple[str, list[str]]:
        statement = self._statements.get((query, size))
        if statement is None:
            text, columns = queries()[query][:2]
            # SQLite compiles a statement anew for each run if a partial index depends on a bare
            # parameter, as in `state = ?`. A batch's statement is long, and needs no such index.
            sql = PARAMETER.sub("+?" if size else "?", self.translate(text))
            if size:
                row = f"({','.join('?' * len(columns))})"
                sql = (
                    f"WITH batch ({', '.join(name for name, _ in columns)}) AS NOT MATERIALIZED "
                    f"(SELECT * FROM (VALUES {','.join([row] * size)}) WHERE column1 IS NOT NULL) "
                    + sql
                )
            statement = self._statements[query, size] = sql, PARAMETER.findall(text)
        return statement

    def _damaged(self, finding: str) -> Damaged:
        self.refused = True
        return Damaged(
            f"the ledger {self.path} is corrupt, or is not a SQLite file ({finding}); it was left "
            "untouched: restore it from a backup, or name another ledger"
        )


def _statements(script: str) -> Iterator[str]:
    """`executescript` would commit the open transaction."""
    statement = ""
    for piece in script.split(";"):
        statement += piece + ";"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    if statement:
        yield statement
