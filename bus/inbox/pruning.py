"""Forgetting what retention no longer needs.

Open incidents and their messages, open periods, effect keys and each schedule's last tick stay.
"""

import asyncio
import time
from functools import partial

from fiamme.protocols.rules import Rules

from ..ledger.ledger import Ledger
from ..ledger.transaction import Transaction
from .claims import forget

CHUNK = 500
MARGIN_SECONDS = 1.0  # the broker expires a message a moment late
REST_PER_SECOND_OF_WORK = 9
DAY = 86400.0


async def prune(ledger: Ledger, rules: Rules) -> None:
    """In small transactions, with rests between, so that deliveries hardly notice."""
    retention = {rule.name: rule.retention for rule in rules.all()}
    longest = max(retention.values())
    for rule in {*retention, *await ledger.read(_rules_in_use)}:
        chunk = partial(_prune_chunk, rule=rule, retention=retention.get(rule, longest))
        while busy_for := await ledger.write(chunk):
            await asyncio.sleep(busy_for * REST_PER_SECOND_OF_WORK)
    await ledger.write(partial(_prune_the_rest, retention=longest))


def _rules_in_use(tx: Transaction) -> list[str]:
    rules = [""]
    while rule := tx.value("next_rule", after=rules[-1]):
        rules.append(rule)
    return rules[1:]


def _prune_chunk(tx: Transaction, rule: str, retention: float) -> float:
    """The seconds that it took, or 0 if nothing is left."""
    started = time.perf_counter()
    cutoff = tx.now - retention - MARGIN_SECONDS
    expired = tx.run("expired_inbox", rule=rule, cutoff=cutoff, limit=CHUNK)
    tx.batch("raise_horizons", expired)
    tx.batch("delete_sessions_left_empty", expired)
    forget(tx, expired)
    duplicates = tx.run("prune_duplicates", rule=rule, cutoff=cutoff, limit=CHUNK)
    return time.perf_counter() - started if CHUNK in (len(expired), len(duplicates)) else 0.0


def _prune_the_rest(tx: Transaction, retention: float) -> None:
    tx.run("prune_incidents", cutoff=tx.now - retention)
    for query in ("prune_verdicts", "prune_workers", "prune_admissions", "prune_commits"):
        tx.run(query, cutoff=tx.now - max(retention, DAY))
