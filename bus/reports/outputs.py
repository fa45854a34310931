"""Listing effects: the actions on the outside world that happened, or may have."""

from typing import Any, Literal

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.processes import is_dead
from fiamme.bus.store.tenants import TENANT_MARK, split_effect_key
from fiamme.protocols.codec.results import plain_result

_SELECT = """
SELECT e.handling, e.agent, e.name, e.keyed, e.key, e.state, e.session, e.started, e.finished,
    e.result, w.state, w.expires, w.machine, w.pid
FROM fiamme.effects e LEFT JOIN fiamme.workers w ON w.id = e.owner
"""
_CONDITIONS = {
    "session": "e.session >= :session AND e.session < :beyond",
    "agent": "e.agent = :agent",
    "name": "e.name = :name",
    "key": f"e.keyed = 1 AND substr(e.key || '{TENANT_MARK}', 1, length(:key) + 1) "
    f"= :key || '{TENANT_MARK}'",
    "since": "e.started >= :since",
    "until": "e.started < :until",
}


class Output(msgspec.Struct, kw_only=True):
    """One effect. It is `unknown` if it was interrupted, and so may or may not have happened."""

    agent: str
    name: str
    key: str | None
    state: Literal["done", "running", "unknown", "not_done"]
    session: str | None
    started: float
    finished: float | None
    result: Any
    tenant: str | None = None
    """Set for a keyed effect."""


def outputs(tx: Transaction, *, limit: int, **filters: str | float | None) -> list[Output]:
    """Newest first, without those that are known not to have happened.

    `filters` are keys of `_CONDITIONS`, and None is no filter. `session` is a prefix.
    """
    params = {name: value for name, value in filters.items() if value is not None}
    where = " AND ".join(["e.state <> 'not_done'", *(_CONDITIONS[field] for field in params)])
    params |= {"beyond": f"{filters.get('session')}g", "limit": limit}
    sql = f"{_SELECT} WHERE {where} ORDER BY e.started DESC LIMIT :limit"
    return [output for _, output in _read(tx, sql, params)]


def effects_of(tx: Transaction, session: str) -> list[tuple[int, Output]]:
    """Oldest first, each with its message's `seq` in the ledger."""
    sql = f"{_SELECT} WHERE e.session = :session ORDER BY e.started"
    return _read(tx, sql, {"session": session})


def _read(tx: Transaction, sql: str, params: dict[str, Any]) -> list[tuple[int, Output]]:
    found = []
    for row in tx.database.run_sql(sql, params):
        seq, agent, name, keyed, key, state, session, started, finished, result = row[:10]
        owner, expires, machine, pid = row[10:]
        if state == "running" and (
            owner not in ("running", "once") or expires < tx.now or is_dead(machine, pid)
        ):
            state = "unknown"
        key, tenant = split_effect_key(key)
        output = Output(
            agent=agent,
            name=name,
            key=key if keyed and key else None,
            tenant=tenant,
            state=state,
            session=session,
            started=started,
            finished=finished if state in ("done", "not_done") else None,
            result=plain_result(result) if result else None,
        )
        found.append((seq, output))
    return found
