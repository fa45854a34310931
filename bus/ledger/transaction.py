"""One open transaction, as the functions in `bus/store` see it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from .database import Database, Row
from .queries import queries

T = TypeVar("T")

BATCH_BYTES = 2**20


class Event(Struct, frozen=True):
    """Something that a transaction tells its own process, once it has committed."""


class Transaction:
    """A function of a transaction may run more than once, so it changes nothing outside it."""

    def __init__(self, database: Database, now: float, owner: str | None) -> None:
        self.database = database
        self.now = now
        self.owner = owner
        """The worker that is writing, if it is one."""
        self.events: list[Event] = []
        self.callbacks: list[Callable[[], object]] = []
        """Called in the writer's thread after the commit."""
        self._deferred: dict[Callable[[Transaction, list[Any]], None], list[Any]] = {}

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

    def lock(self, kind: str, *keys: str) -> None:
        """Hold these keys until the transaction ends. Later reads see what earlier holders wrote.

        There is nothing to do while write transactions run one at a time.
        """

    def allocate(self, count: int) -> range:
        """Row numbers that have never been used."""
        end = self.value("allocate", count=count)
        return range(end - count, end)

    def defer(self, write: Callable[["Transaction", list[T]], None], items: list[T]) -> None:
        """Collect items, so that one call of `write` stores them all just before the commit."""
        self._deferred.setdefault(write, []).extend(items)

    def commit(self) -> None:
        for write, items in self._deferred.items():
            write(self, items)
        self.database.commit()
        for callback in self.callbacks:
            callback()


def within_budget(sizes: list[Row], budget: int) -> list[Row]:
    """Of rows of (number, size), the numbers of the first that fit the budget, and at least one."""
    chosen: list[Row] = []
    for seq, size in sizes:
        budget -= size
        if budget < 0 and chosen:
            break
        chosen.append((seq,))
    return chosen
