"""Resuming or skipping the messages of closed incidents, a batch to a transaction.

A decision closes its incident at once, and that is its durable record. Any process can then move
the messages that are still held, so the decision holds even if the process that made it dies.
"""

import asyncio
import time
from functools import partial

from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction

from . import incidents, sessions, verdicts, work
from .events import MessagesLeft

INCIDENT_CANCELLED = "was cancelled"
"""Ends the stored reason of a message that a person cancelled. Reports look for it."""


async def settle_all(ledger: Ledger) -> None:
    """Each batch is followed by a rest as long, in which others can take SQLite's write lock."""
    for id in await ledger.read(unsettled):
        more = True
        while more:
            started = time.monotonic()
            more = await ledger.chore(partial(settle, id=id))
            await asyncio.sleep((time.monotonic() - started) * more)


def unsettled(tx: Transaction) -> list[str]:
    return [id for (id,) in tx.run("unsettled_incidents")]


def settle(tx: Transaction, id: str) -> bool:
    """Move one batch. True if there may be more."""
    incidents.lock(tx, id)
    for _, kind, state, *_ in tx.run("incident", id=id):
        if state == "resumed":
            return incidents.resume_batch(tx, id, kind)
        if state == "cancelled":
            return _skip_batch(tx, id, kind)
    return False


def _skip_batch(tx: Transaction, id: str, kind: str) -> bool:
    rows = work.load_all(tx, tx.run("next_held", id=id, limit=work.BATCH))
    in_force = sessions.verdicts_on(tx, {row.session for row in rows})
    skips = []
    for row in rows:
        verdict = in_force.get(row.session)
        if verdict and verdict.state == "cancelled":
            skips.append(work.Skip(row, verdicts.why_skipped(verdict), whole_session=True))
        else:
            skips.append(work.Skip(row, f"{kind} incident {id[:12]} {INCIDENT_CANCELLED}"))
    work.skip_all(tx, skips)
    if more := len(rows) == work.BATCH:
        tx.events.append(MessagesLeft())
    return more
