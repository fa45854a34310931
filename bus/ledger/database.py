"""What the ledger needs from a database. Calls block, so they are made in the ledger's threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fiamme.protocols.errors import LedgerError

from .user_sql import Statement

Row = tuple[Any, ...]
Params = Mapping[str, Any]
Later = Callable[[], list[Row]]
"""Gives the rows of a query. The first call may cost a round trip."""

LOCK_WAIT_SECONDS = 3.0


class Unavailable(LedgerError):
    """Locked, full, read-only or out of reach. Nothing was committed, and it may clear."""


class Crowded(Unavailable):
    """The server allows no further connection. Those that are open still work."""


class Locked(Unavailable):
    """Another connection holds a lock that this one needs."""


class Conflict(Locked):
    """This transaction lost a race with another. The ledger runs it again at once."""

    def __init__(self, text: str = "other writers keep changing the same rows of the ledger"):
        super().__init__(text)


class Damaged(LedgerError):
    """Corrupt, or from a newer version. It must not be written."""


class Database(ABC):
    """One connection, opened on first use and again after it breaks."""

    always_syncs = False
    concurrent = False
    """Whether write transactions run side by side."""

    def __init__(self, schema: str) -> None:
        self.schema = schema
        self.migrated = False
        self.owner: str | None = None
        """The worker whose transactions these are."""
        self.refused = False
        self.retry_on_outage = False
        """Whether the owner waits for an outage to end. Any thread may change it."""

    @abstractmethod
    def begin(
        self, *, write: bool, sync: bool = True, lock_wait: float = LOCK_WAIT_SECONDS
    ) -> float:
        """Returns the ledger's time.

        Without `sync`, the commit may reach the disk only with a later one. A statement that waits
        longer than `lock_wait` for a concurrent writer raises `Conflict`.
        """

    @abstractmethod
    def now(self) -> float:
        """The ledger's time, without a round trip."""

    @abstractmethod
    def commit(self) -> None:
        """Durable once it returns. If it raises, nothing was committed."""

    @abstractmethod
    def rollback(self) -> None:
        """Never raises."""

    @abstractmethod
    def run(self, query: str, params: Params, batch: Sequence[Row] = ()) -> list[Row]:
        """Run one of the named queries. One that gives no rows may run, and fail, later."""

    def send(self, query: str, params: Params, batch: Sequence[Row] = ()) -> Later:
        """Like `run`, but nothing waits for the rows. Statements still run in order."""
        rows = self.run(query, params, batch)
        return lambda: rows

    def expect(self, count: int, query: str, params: Params, batch: Sequence[Row] = ()) -> None:
        """Unless the query gives `count` rows, raise `Conflict` before any later result."""
        if len(self.run(query, params, batch)) != count:
            raise Conflict

    def assume(self, count: int, query: str, params: Params, batch: Sequence[Row] = ()) -> None:
        """Like `expect`, but no later statement runs, and the commit need not wait for the rows."""
        self.expect(count, query, params, batch)

    def confirm(self) -> None:  # noqa: B027
        """Raise now whatever `expect` and `change` have yet to raise."""

    def exclude_writers(self) -> None:  # noqa: B027
        """Be the only writer, until the transaction ends."""

    def end_transactions_of(self, owner: str) -> None:  # noqa: B027
        """Roll back what a lost worker has left open."""

    def take_turn(self) -> None:  # noqa: B027
        """Exclude the other writers that call this, until the transaction ends."""

    @abstractmethod
    def run_sql(self, sql: str, params: Params) -> list[Row]:
        """Run SQL that is written like the named queries."""

    @abstractmethod
    def change(self, statements: Sequence[Statement], *, alone: bool) -> None:
        """Run users' statements. Any failure is a `StatementFailed`, which may come later.

        Unless one message is `alone` in the transaction, a slow statement is cut short.
        """

    @abstractmethod
    def script(self, sql: str) -> None:
        """Run several statements, as they are, inside the open transaction."""

    @abstractmethod
    def translate(self, sql: str) -> str:
        """Our table names and column types, as this database spells them."""

    @abstractmethod
    def is_set_up(self) -> bool: ...

    @abstractmethod
    def prepare_to_write(self, *, verify: bool) -> None:
        """Called outside a transaction, once the schema's version has been accepted."""

    def upgrading(self) -> AbstractContextManager[None]:
        """Surrounds the scripts that change an existing ledger, inside their transaction."""
        return nullcontext()

    def mend(self) -> None:  # noqa: B027
        """Called outside a transaction, when a worker starts on the current schema."""

    @abstractmethod
    def close(self) -> None: ...
