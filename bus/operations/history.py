"""Copying agents' rows from one ledger to another, in small transactions: both may be in use."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import verdicts
from fiamme.bus.store.claims import forget
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.wire.verdicts import Verdict

Record = dict[str, Any]

CHUNK = 100


class _Table(NamedTuple):
    name: str
    key: str
    rows: str = "agent IN ({agents})"
    conflict: str = "DO NOTHING"


def _of_agents(column: str, theirs: str) -> str:
    return " OR ".join(
        f"EXISTS (SELECT 1 FROM fiamme.{table} x WHERE x.{theirs} = t.{column} "
        "AND x.agent IN ({agents}))"
        for table in ("work", "inbox")
    )


def _keep_greatest(key: str, columns: str) -> str:
    changes = (f"{name} = greatest(t.{name}, excluded.{name})" for name in columns.split())
    return f"({key}) DO UPDATE SET {', '.join(changes)}"


_COUNTERS = (
    "messages reentries depth tokens cost base_messages base_reentries base_tokens base_cost"
)
_EFFECT = ("state", "turn", "owner", "handling", "session", "started", "finished", "result")
_VERDICTS = _Table("verdicts", "scope", "true")
_INCIDENTS = _Table(
    "incidents",
    "id",
    "agent IN ({agents}) OR EXISTS "
    "(SELECT 1 FROM fiamme.work w WHERE w.incident = t.id AND w.agent IN ({agents}))",
    "(id) DO UPDATE SET state = excluded.state, closed = NULL WHERE excluded.closed IS NULL",
)
# The order matters, because the source may be in use. `inbox` precedes `work`, so that a row that
# finishes meanwhile is not copied twice. `horizons` is last, because pruning raises a horizon.
_HISTORY = (
    _Table("inbox", "seq"),
    _Table("work", "seq"),
    _Table("steps", "handling, kind, name", _of_agents("handling", "seq")),
    _Table("waits", "handling, name", _of_agents("handling", "seq")),
    _Table("questions", "id", "true"),
    _Table("events", "seq", _of_agents("handling", "seq")),
    _Table(
        "effects",
        "agent, name, keyed, key",
        conflict="(agent, name, keyed, key) DO UPDATE SET "
        + ", ".join(f"{name} = excluded.{name}" for name in _EFFECT)
        + " WHERE excluded.state = 'done' OR t.state = 'not_done'",
    ),
    _Table(
        "sessions",
        "session, begun",
        _of_agents("session", "session"),
        _keep_greatest("session, begun", _COUNTERS),
    ),
    _Table("duplicates", "token", "agent IS NULL OR agent IN ({agents})"),
    _Table("workers", "id", "state IN ('stopped', 'lost')"),
    _Table("schedules", "agent, name", conflict=_keep_greatest("agent, name", "last_tick")),
    _Table("schedule_functions", "agent, handler"),
    _Table("spending", "period, tenant, agent"),
    _Table("pauses", "kind, name", "kind = 'agent' AND name IN ({agents})"),
    _Table("stalls", "cause, agent, item"),
    _Table("horizons", "agent, rule", conflict=_keep_greatest("agent, rule", "time")),
)


class Copier:
    def __init__(self, source: Ledger, target: Ledger, agents: Sequence[str]) -> None:
        self._source, self._target = source, target
        self._params = {f"agent{n}": agent for n, agent in enumerate(agents)}
        self._agents = ", ".join(f":{name}" for name in self._params) or "NULL"

    async def copy_history(self) -> dict[str, int]:
        """Starts afresh each time, so it is safe after an interruption. Returns rows by table."""
        await self._clear(self._target, "work", "inbox")
        await self._run(self._target, "DELETE FROM fiamme.stalls WHERE agent IN ({agents})")
        await self._run(
            self._target,
            "DELETE FROM fiamme.effects WHERE agent IN ({agents}) AND state <> 'done' "
            "AND handling IS NOT NULL",
        )
        used = await self._source.write(lambda tx: tx.allocate(1)[0])
        offset = (await self._target.write(lambda tx: tx.allocate_range(used))).start
        async for rows in self._chunks(_VERDICTS):
            await self._target.write(partial(_apply_verdicts, rows))
        merged: dict[str, str] = {}
        counts = dict.fromkeys(["incidents", *(table.name for table in _HISTORY)], 0)
        async for rows in self._chunks(_INCIDENTS):
            merged |= await self._target.write(partial(_merge_incidents, rows))
            counts["incidents"] += len(rows)
        for table in _HISTORY:
            async for rows in self._chunks(table):
                renumbered = [_renumber(table, row, offset, merged) for row in rows]
                await self._target.write(partial(_insert, table, renumbered))
                counts[table.name] += len(rows)
        return counts

    async def hand_over_unsent(self, *, everything: bool) -> int:
        """Delete each row once the target has it. A message sent twice is deduplicated by id."""
        tables = [_Table("outbox", "seq")]
        if everything:
            tables = [_Table(name, "seq", "true") for name in ("outbox", "staged", "staged_v2")]
        count = 0
        for table in tables:
            async for rows in self._chunks(table):
                await self._target.write(partial(_insert_unsent, table, rows))
                numbers = ", ".join(str(row["seq"]) for row in rows)
                await self._run(
                    self._source, f"DELETE FROM fiamme.{table.name} WHERE seq IN ({numbers})"
                )
                count += len(rows)
        return count

    async def clear_unfinished(self) -> None:
        """Delete the moved work from the old ledger, so that nobody resumes it there."""
        await self._clear(self._source, "work")
        await self._run(self._source, "DELETE FROM fiamme.stalls WHERE agent IN ({agents})")
        await self._run(
            self._source,
            "DELETE FROM fiamme.incidents AS t WHERE closed IS NULL AND agent IN ({agents}) "
            "AND NOT EXISTS (SELECT 1 FROM fiamme.work w WHERE w.incident = t.id)",
        )

    async def _run(self, ledger: Ledger, sql: str) -> None:
        sql = sql.format(agents=self._agents)
        await ledger.write(lambda tx: tx.database.run_sql(sql, self._params))

    async def _clear(self, ledger: Ledger, *tables: str) -> None:
        def delete(rows: list[tuple[int]], tx: Transaction) -> None:
            tx.batch("delete_work", rows)
            forget(tx, rows)

        for table in tables:
            async for rows in self._chunks(_Table(table, "seq"), ledger, ["seq"]):
                await ledger.write(partial(delete, [(row["seq"],) for row in rows]))

    async def _chunks(
        self, table: _Table, ledger: Ledger | None = None, columns: Sequence[str] = ()
    ) -> AsyncIterator[list[Record]]:
        ledger = ledger or self._source
        columns = columns or await ledger.read(partial(_columns, ledger.location, table.name))
        keys, last = table.key.split(", "), None

        def read(tx: Transaction) -> list[Record]:
            sql = f"SELECT {', '.join(columns)} FROM fiamme.{table.name} AS t WHERE ({table.rows})"
            params = dict(self._params)
            if last:
                sql += f" AND ({table.key}) > ({', '.join(f':{key}' for key in keys)})"
                params |= {key: last[key] for key in keys}
            sql = f"{sql} ORDER BY {table.key} LIMIT {CHUNK}".format(agents=self._agents)
            return [
                dict(zip(columns, row, strict=True)) for row in tx.database.run_sql(sql, params)
            ]

        while rows := await ledger.read(read):
            yield rows
            last = rows[-1]


def _columns(location: str, table: str, tx: Transaction) -> list[str]:
    query = "postgres_columns" if is_postgres(location) else "sqlite_columns"
    return [name for (name,) in tx.run(query, table=tx.database.translate(f"fiamme.{table}"))]


def _renumber(table: _Table, row: Record, offset: int, merged: dict[str, str]) -> Record:
    row = dict(row)
    if table.name == "events":
        del row["seq"]
    for column in ("seq", "handling", "batch_id"):
        if row.get(column) is not None:
            row[column] += offset
    if row.get("incident") in merged:
        row["incident"] = merged[row["incident"]]
    return row


def _insert(table: _Table, rows: list[Record], tx: Transaction) -> None:
    columns = list(rows[0])
    values = ", ".join(
        f"({', '.join(f':{column}_{n}' for column in columns)})" for n in range(len(rows))
    )
    tx.database.run_sql(
        f"INSERT INTO fiamme.{table.name} AS t ({', '.join(columns)}) VALUES {values} "
        f"ON CONFLICT {table.conflict}",
        {f"{column}_{n}": row[column] for n, row in enumerate(rows) for column in columns},
    )


def _insert_unsent(table: _Table, rows: list[Record], tx: Transaction) -> None:
    if table.name == "outbox":
        numbered = zip(rows, tx.allocate(len(rows)), strict=True)
        _insert(table, [row | {"seq": seq, "owner": None} for row, seq in numbered], tx)
    else:
        _insert(table, [{k: v for k, v in row.items() if k != "seq"} for row in rows], tx)


def _apply_verdicts(rows: list[Record], tx: Transaction) -> None:
    for row in rows:
        verdicts.apply(tx, msgspec.json.decode(row["verdict"], type=Verdict))


def _merge_incidents(rows: list[Record], tx: Transaction) -> dict[str, str]:
    """Merge open incidents into the target's with the same signature. Maps old ids to new."""
    merged = {}
    tx.lock("incident", *(row["signature"] for row in rows))
    for row in rows:
        same = row["closed"] is None and tx.value("open_incident_with", signature=row["signature"])
        if same:
            merged[row["id"]] = same
        else:
            _insert(_INCIDENTS, [row], tx)
    return merged
