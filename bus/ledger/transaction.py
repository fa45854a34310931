"""One open transaction, as the functions in `bus/store` see it, and running one to its end."""

import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from .database import Conflict, Database, Later, Row
from .locks import Locks
from .queries import queries
from .user_sql import Statement, StatementFailed

T = TypeVar("T")
R = TypeVar("R")

BATCH_BYTES = 2**20
MOST_RUNS = 8
MOST_STATEMENT_RUNS = 4


class Event(Struct, frozen=True):
    """Something that a transaction tells its own process, once it has committed."""


class Transaction:
    """A function of a transaction may run more than once, so it changes nothing outside it.

    Statements run in the order of the calls. Only a call that needs rows costs a round trip.
    """

    alone = True
    """No other caller's work shares this transaction."""
    optimistic = False
    """It is concurrent and has lost no race, so it may `assume` what it would otherwise read."""

    def __init__(
        self, database: Database, now: float, owner: str | None, locks: Locks | None = None
    ) -> None:
        self.database = database
        self.now = now
        self.owner = owner
        """The worker that is writing, if it is one."""
        self.concurrent = locks is not None
        """Whether others can commit between two of this transaction's statements."""
        self.events: list[Event] = []
        self.callbacks: list[Callable[[], object]] = []
        """Called in the writer's thread after the commit."""
        self._locks = locks
        self._deferred: dict[Callable[[Transaction, list[Any]], None], list[Any]] = {}
        self._numbers: list[int] = []
        self._reserved: list[Later] = []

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

    def send(self, query: str, rows: Sequence[Row] | None = None, /, **params: Any) -> Later:
        """Like `run` or `batch`, but it shares a later round trip. Call the result for its rows."""
        return self.database.send(query, params, rows or ()) if rows or rows is None else list

    def expect(self, count: int, query: str, rows: Sequence[Row] = (), /, **params: Any) -> None:
        """Run a query. Unless it gives `count` rows, the transaction starts again."""
        self.database.expect(count, query, params, rows)

    def assume(self, count: int, query: str, rows: Sequence[Row] = (), /, **params: Any) -> None:
        """Like `expect`, but one round trip less. The server logs a failure, so keep those rare."""
        self.database.assume(count, query, params, rows)

    def change(self, statements: Sequence[Statement]) -> None:
        """Run users' statements. They may block, so do it before taking any lock."""
        if statements:
            self.database.change(statements, alone=self.alone)

    def lock(self, kind: str, *keys: str, shared: bool = False) -> None:
        """Hold these keys until the transaction ends. Later reads see what earlier holders wrote.

        A `shared` lock excludes only the holders that do not share.
        """
        if self._locks and keys:
            self._locks.take(kind, keys, exclusive=not shared)

    def reserve(self, count: int) -> None:
        """Fetch numbers for a later `allocate`, to save it a round trip."""
        if self.concurrent and count:
            self._reserved.append(self.send("next_numbers", count=count))

    def allocate(self, count: int) -> Sequence[int]:
        """Rising row numbers that have never been used."""
        if not self.concurrent:
            return self.allocate_range(count)
        numbers = self._numbers + [n for rows in self._reserved for (n,) in rows()]
        if len(numbers) < count:
            numbers += [n for (n,) in self.run("next_numbers", count=count - len(numbers))]
        self._numbers, self._reserved = numbers[count:], []
        return numbers[:count]

    def allocate_range(self, count: int) -> range:
        """Consecutive row numbers. All other writers wait for the transaction to end."""
        self.database.exclude_writers()
        end = self.value("allocate", count=count)
        return range(end - count, end)

    def defer(self, write: Callable[["Transaction", list[T]], None], items: list[T]) -> None:
        """Collect items, so that one call of `write` stores them all just before the commit."""
        self._deferred.setdefault(write, []).extend(items)

    def finish(self) -> None:
        """Do all but commit. Deferred writes come last, so their locks are the briefest."""
        self.database.confirm()
        while self._deferred:
            write = next(iter(self._deferred))
            write(self, self._deferred.pop(write))
        self.database.confirm()

    def commit(self) -> None:
        self.finish()
        self.database.commit()
        for callback in self.callbacks:
            callback()


def transact(
    database: Database, logic: Callable[[Transaction], R], owner: str | None, *, sync: bool = True
) -> tuple[R, Transaction]:
    """Commit `logic`, running it again whenever it loses a race."""
    locks = Locks(database) if database.concurrent else None
    database.owner, runs = owner, 0
    while True:
        runs += 1
        # The server takes a second to find a deadlock. A short, random wait breaks it sooner.
        lock_wait = min(random.uniform(0.05, 0.1) * 2**runs, 1.5)
        try:
            now = database.begin(write=True, sync=sync, lock_wait=lock_wait)
            tx = Transaction(database, now, owner, locks)
            tx.optimistic = tx.concurrent and runs == 1
            result = logic(tx)
            tx.commit()
        except BaseException as error:
            database.rollback()
            if isinstance(error, StatementFailed) and error.may_pass and runs < MOST_STATEMENT_RUNS:
                transact(database, touch, owner)  # raises if the trouble is the ledger's
            elif not isinstance(error, Conflict) or runs >= MOST_RUNS:
                raise
            if locks:
                locks.released()
        else:
            return result, tx


def read(database: Database, logic: Callable[[Transaction], R], owner: str | None = None) -> R:
    """Run `logic` on one snapshot."""
    try:
        return logic(Transaction(database, database.begin(write=False), owner))
    finally:
        database.rollback()


def touch(tx: Transaction) -> None:
    """The smallest write. On SQLite, a commit that changes nothing syncs nothing."""
    tx.allocate(1)


def within_budget(sizes: list[Row], budget: int) -> list[Row]:
    """Of rows of (number, size), the numbers of the first that fit the budget, and at least one."""
    chosen: list[Row] = []
    for seq, size in sizes:
        budget -= size
        if budget < 0 and chosen:
            break
        chosen.append((seq,))
    return chosen
