"""A SQLite ledger with a long history, made by copying its real rows under fresh ids."""

import os
import sqlite3
import time
from contextlib import closing

DAY = 86400
OLDEST, NEWEST = 6 * DAY, 2 * DAY
"""The copies' ages: within the default retention, and past `SHORT_RETENTION`."""
SHORT_RETENTION = "1d"

# A key's fingerprint is random throughout. Other ids start with a coarse clock.
KEYED_ID = "lower(hex(randomblob(16)))"
DATED_ID = "printf('%04x', CAST(time * 16 AS integer) & 65535) || lower(hex(randomblob(14)))"


def old_rows(ledger: str) -> int:
    query = "SELECT count(*) FROM fiamme__inbox WHERE rule = 'default' AND kept_from < ?"
    return _value(ledger, query, time.time() - DAY)


def any_session(ledger: str) -> str:
    return _value(ledger, "SELECT session FROM fiamme__inbox ORDER BY seq DESC LIMIT 1")


def bytes_in_use(ledger: str) -> int:
    return _value(
        ledger,
        "SELECT (page_count - freelist_count) * page_size "
        "FROM pragma_page_count, pragma_freelist_count, pragma_page_size",
    )


def fill(ledger: str, rows: int, *, keyed: bool) -> None:
    """Bring the number of old rows up to `rows`. The ledger must hold a real one."""
    missing = rows - old_rows(ledger)
    if missing <= 0:
        return
    with closing(sqlite3.connect(ledger, isolation_level=None)) as db:
        db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -500000; PRAGMA temp_store = MEMORY"
        )
        db.execute("BEGIN")
        db.execute(
            f"""CREATE TEMP TABLE fresh AS
            WITH RECURSIVE numbers (n) AS (
                SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :missing),
            times AS (SELECT n, :oldest + n * :step AS time FROM numbers)
            SELECT next + n AS seq, time, {KEYED_ID if keyed else DATED_ID} AS id
            FROM times, fiamme__counter""",
            {"missing": missing, "oldest": time.time() - OLDEST, "step": (OLDEST - NEWEST) / rows},
        )
        db.execute("UPDATE fiamme__counter SET next = next + ?", [missing])
        for table in ("fiamme__inbox", "fiamme__sessions"):
            _copy_a_row(db, table)
        db.execute("COMMIT")
        db.execute("PRAGMA journal_mode = WAL")
    os.sync()  # or the trial would pay for writing it out


def _copy_a_row(db: sqlite3.Connection, table: str) -> None:
    changed = {
        "seq": "fresh.seq",
        "position": "CAST(fresh.time * 1e9 AS integer)",
        **dict.fromkeys(["id", "session"], "fresh.id"),
        "key": "CASE WHEN model.key IS NOT NULL THEN lower(hex(randomblob(18))) END",
        **dict.fromkeys(
            ["time", "latest", "kept_from", "started", "finished", "begun"], "fresh.time"
        ),
    }
    columns = [name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", [table])]
    values = ", ".join(changed.get(name, f'model."{name}"') for name in columns)
    db.execute(f"CREATE TEMP TABLE model AS SELECT * FROM {table} LIMIT 1")
    db.execute(f"INSERT INTO {table} SELECT {values} FROM model CROSS JOIN fresh")
    db.execute("DROP TABLE model")


def _value(ledger: str, query: str, *params: object):
    with closing(sqlite3.connect(ledger)) as db:
        return db.execute(query, params).fetchone()[0]
