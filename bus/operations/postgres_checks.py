"""The doctor's checks of a PostgreSQL server. They need no ledger, and change nothing."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, cast

from fiamme.bus.ledger.migrations import connect
from fiamme.bus.ledger.transaction import Transaction, read

from .broker_checks import NEARLY_FULL
from .findings import Finding, skew

if TYPE_CHECKING:
    from fiamme.bus.ledger.postgres import Postgres

SLOW_CONNECT_SECONDS = 2.0


def examine(url: str, namespace: str) -> list[Finding]:
    with closing(cast("Postgres", connect(url, namespace))) as database:
        started = time.monotonic()
        info = database.info()
        [(digits, read_only)] = database.run("postgres_session", {})
        found = list(_reaching(url, f"{info.host}:{info.port}", time.monotonic() - started))
        if read_only == "on":
            cure = "name the primary in the URL, alone or beside its standbys"
            found.append(Finding("postgres", "problem", "PostgreSQL is read-only", cure))
        if int(digits) < 1:
            text = f"extra_float_digits is {digits}, so Fiamme raises it for its own transactions"
            found.append(Finding("postgres", "ok", text))
        return read(database, lambda tx: list(_server(tx, info.backend_pid))) + found


def _reaching(url: str, address: str, seconds: float) -> Iterator[Finding]:
    from psycopg.conninfo import conninfo_to_dict

    if (hosts := str(conninfo_to_dict(url).get("host")).count(",") + 1) > 1:
        yield Finding("postgres", "ok", f"of the URL's {hosts} hosts, {address} is in use")
    if seconds > SLOW_CONNECT_SECONDS:
        yield Finding(
            "postgres",
            "warning",
            f"connecting to PostgreSQL took {seconds:.0f} s",
            "if it wakes slowly, allow for that with ?connect_timeout= in the URL"
            if hosts == 1
            else "an earlier host in the URL may be down; mend it, or list it last",
        )


def _server(tx: Transaction, greeted_by: int) -> Iterator[Finding]:
    before = time.time()
    [(now, version, fsync, most, used, encoding, pid)] = tx.run("postgres_server")
    clock = skew("PostgreSQL", now, before, time.time())
    yield Finding("postgres", "ok", f"PostgreSQL {version}")
    if fsync != "on":
        text = "PostgreSQL runs with fsync off, so a power cut can corrupt the ledger"
        yield Finding("postgres", "warning", text, "set fsync = on")
    if used >= int(most) * NEARLY_FULL:
        text = f"{used} of PostgreSQL's {most} connections are in use"
        cure = "raise max_connections, or run more agents in each process"
        yield Finding("postgres", "warning", text, cure)
    if encoding not in ("UTF8", "SQL_ASCII"):
        yield Finding(
            "postgres",
            "warning",
            f"the database's encoding is {encoding}, so your own SQL fails on other characters",
            "Fiamme escapes them in its own tables; for yours, use a UTF8 database",
        )
    if pid != greeted_by:  # a pooler greets its clients with a process id of its own making
        text = "a pooler lies between; Fiamme keeps no session state, so transaction mode is safe"
        yield Finding("postgres", "ok", text)
    for (name,) in tx.run("postgres_publications", schema=tx.database.schema):
        text = f"the publication {name} replicates the ledger's tables, payloads included"
        yield Finding("postgres", "ok", text)
    yield clock
