"""What ledger logic is written against, and what it has to tell the process afterwards."""

from collections.abc import Callable, Sequence
from typing import Any

from fiamme.protocols.wire.outgoing import Outgoing

from .database import Database, Row
from .queries import queries

BATCH_BYTES = 2**20


class Transaction:
    """Logic may run more than once, so it changes nothing outside its transaction."""

    def __init__(self, database: Database, now: float, owner: str | None) -> None:
        self.database = database
        self.now = now
        self.owner = owner
        """The worker that is writing, if it is one."""
        self.outgoing: list[Outgoing] = []
        self.to_send: list[tuple[int, Outgoing]] = []
        """Outbox rows that this process must publish once the transaction has committed."""
        self.news: list[object] = []
        """For the ledger's listener, once the transaction has committed."""
        self.callbacks: list[Callable[[], object]] = []
        self.wake = False
        """Something now waits in the ledger for a worker to take it."""

    def run(self, query: str, /, **params: Any) -> list[Row]:
        return self.database.run(query, params)

    def batch(self, query: str, rows: Sequence[Row], /, **params: Any) -> list[Row]:
        """The first column of a batch is never NULL."""
        if not rows:
            return []
        # Drivers copy parameters several times, and a prepared statement keeps its last ones.
        size = sum([len(row[column] or b"") for column in queries()[query].blobs for row in rows])
        if size <= BATCH_BYTES or len(rows) == 1:
            return self.database.run(query, params, rows)
        half = len(rows) // 2
        return self.batch(query, rows[:half], **params) + self.batch(query, rows[half:], **params)

    def value(self, query: str, /, **params: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.database.run(query, params)
        return rows[0][0] if rows else None

    def allocate(self, count: int) -> range:
        end = self.value("allocate", count=count)
        return range(end - count, end)

    def write_outbox(self) -> None:
        if not self.outgoing:
            return
        rows = []
        for seq, message in zip(self.allocate(len(self.outgoing)), self.outgoing, strict=True):
            if message.delay:
                owner, due, self.wake = None, self.now + message.delay, True
            else:
                owner, due = self.owner, self.now
                self.to_send.append((seq, message))
            m = message
            rows.append(
                (seq, owner, due, m.agent, m.session, int(m.internal), m.subject, m.headers, m.body)
            )
        self.batch("insert_outbox", rows)
        self.outgoing = []


def within_budget(sizes: list[Row], budget: int) -> list[Row]:
    """The first rows of (number, size) that fit, and at least one, as a batch of numbers."""
    chosen: list[Row] = []
    for seq, size in sizes:
        budget -= size
        if budget < 0 and chosen:
            break
        chosen.append((seq,))
    return chosen
