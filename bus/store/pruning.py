"""Forgetting what retention no longer needs.

Open incidents and their messages, open periods, effect keys and each schedule's last tick stay.
"""

import asyncio
import time
from functools import partial
from typing import NamedTuple

from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.settings.rules import Rules

from . import clock, stalls
from .claims import forget

CHUNK = 500
LARGEST_CHUNK = 2000
BURST_ROWS = 100_000  # the inbox may grow by this much before pruning gives up its rests
MARGIN_SECONDS = 1.0  # the broker expires a message a moment late
REST_PER_SECOND_OF_WORK = 9
DAY = 86400.0
LANE = "(housekeeping)"


class _Progress(NamedTuple):
    seconds: float
    added: int
    """Rows that deliveries have put in the inbox since the chunk before."""
    newest: int


async def prune(ledger: Ledger, rules: Rules) -> None:
    """In small transactions, with rests between, unless the inbox keeps growing meanwhile."""
    retention = {rule.name: rule.retention for rule in rules.all()}
    longest = max(retention.values())
    for rule in {*retention, *await ledger.read(_rules_in_use)}:
        await _prune_rule(ledger, rule, retention.get(rule, longest))
    await ledger.write(partial(_prune_the_rest, retention=longest), lane=LANE)


async def _prune_rule(ledger: Ledger, rule: str, retention: float) -> None:
    newest, growth = await ledger.read(lambda tx: tx.value("newest_in_inbox")), 0
    while True:
        limit = LARGEST_CHUNK if growth > BURST_ROWS else CHUNK
        chunk = partial(_prune_chunk, rule=rule, retention=retention, limit=limit, after=newest)
        if not (progress := await ledger.write(chunk, lane=LANE)):
            return
        newest, growth = progress.newest, max(0, growth + progress.added - limit)
        if growth <= BURST_ROWS:
            await asyncio.sleep(progress.seconds * REST_PER_SECOND_OF_WORK)


def _rules_in_use(tx: Transaction) -> list[str]:
    rules = [""]
    while rule := tx.value("next_rule", after=rules[-1]):
        rules.append(rule)
    return rules[1:]


def _prune_chunk(
    tx: Transaction, rule: str, retention: float, limit: int, after: int
) -> _Progress | None:
    """None if nothing is left."""
    started = time.perf_counter()
    tx.lock("pruning", "")  # two that each took half of a session's rows would leave its counters
    cutoff = clock.read(tx).passed - retention - MARGIN_SECONDS
    expired = tx.run("expired_inbox", rule=rule, cutoff=cutoff, limit=limit)
    tx.batch("raise_horizons", expired)
    tx.batch("delete_sessions_left_empty", expired)
    forget(tx, expired)
    duplicates = tx.run("prune_duplicates", rule=rule, cutoff=cutoff, limit=limit)
    if limit not in (len(expired), len(duplicates)):
        return None
    [(added, newest)] = tx.run("added_to_inbox", after=after)
    return _Progress(time.perf_counter() - started, added, newest or after)


def _prune_the_rest(tx: Transaction, retention: float) -> None:
    now = clock.read(tx).passed
    stalls.end(tx, tx.run("expired_stalls", cutoff=now - max(retention, DAY)))
    tx.run("prune_questions", cutoff=now - retention)
    tx.run("prune_incidents", cutoff=now - retention)
    for table in (
        "verdicts",
        "workers",
        "admissions",
        "commits",
        "clocks",
        "spending",
        "estimates",
        "limit_turns",
    ):
        tx.run(f"prune_{table}", cutoff=now - max(retention, DAY))
