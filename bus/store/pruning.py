"""Forgetting what retention no longer needs.

Open incidents and their messages, open periods, effect keys and each schedule's last tick stay.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.errors import LedgerError
from fiamme.protocols.settings.rules import Rules

from . import clock, stalls
from .claims import forget

CHUNK = 500
LARGEST_CHUNK = 2000
BURST_ROWS = 100_000  # the inbox may grow by this much before pruning gives up its rests
MARGIN_SECONDS = 1.0  # the broker expires a message a moment late
REST_PER_SECOND_OF_WORK = 9
DAY = 86400.0
_SMALL_TABLES = (
    "workers",
    "admissions",
    "commits",
    "clocks",
    "spending",
    "estimates",
    "limit_turns",
)


class _Progress(NamedTuple):
    seconds: float
    added: int
    """Rows that deliveries have put in the inbox since the chunk before."""
    newest: int


async def prune(ledger: Ledger, rules: Rules) -> None:
    """In small transactions, with rests between, unless the inbox keeps growing meanwhile.

    A part that fails stops no other. Its error is raised at the end.
    """
    retention = {rule.name: rule.retention for rule in rules.all()}
    longest = max(retention.values())
    jobs: list[Callable[[], Awaitable[None]]] = [
        *(
            partial(_prune_rule, ledger, rule, retention.get(rule, longest))
            for rule in {*retention, *await ledger.read(_rules_in_use)}
        ),
        *(partial(_prune_table, ledger, table, longest) for table in ("questions", "incidents")),
        partial(_prune_table, ledger, "verdicts", max(longest, DAY)),
        partial(ledger.chore, partial(_prune_the_rest, retention=max(longest, DAY))),
    ]
    errors = []
    for job in jobs:
        try:
            await job()
        except LedgerError as error:
            errors.append(error)
    if errors:
        raise errors[0]


async def _prune_table(ledger: Ledger, table: str, retention: float) -> None:
    def prune_chunk(tx: Transaction) -> int:
        return len(tx.run(f"prune_{table}", cutoff=clock.read(tx).passed - retention, limit=CHUNK))

    started = time.perf_counter()
    while await ledger.chore(prune_chunk) == CHUNK:
        await asyncio.sleep(time.perf_counter() - started)
        started = time.perf_counter()


async def _prune_rule(ledger: Ledger, rule: str, retention: float) -> None:
    newest, growth = await ledger.read(lambda tx: tx.value("newest_in_inbox")), 0
    while True:
        limit = LARGEST_CHUNK if growth > BURST_ROWS else CHUNK
        chunk = partial(_prune_chunk, rule=rule, retention=retention, limit=limit, after=newest)
        if not (progress := await ledger.chore(chunk)):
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
    cutoff = clock.read(tx).passed - retention
    stalls.end(tx, tx.run("expired_stalls", cutoff=cutoff))
    for table in _SMALL_TABLES:
        tx.run(f"prune_{table}", cutoff=cutoff)
