"""What the ledger needs from a database. Calls block, so they are made in the ledger's threads."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from fiamme.protocols.errors import LedgerError

Row = tuple[Any, ...]
Params = Mapping[str, Any]


class Unavailable(LedgerError):
    """Locked, full, read-only or out of reach. Nothing was committed, and it may clear."""


class Locked(Unavailable):
    """Another connection has the write lock."""


class Damaged(LedgerError):
    """Corrupt, or from a newer version. It must not be written."""


class Database(ABC):
    """One connection, opened on first use and again after it breaks."""

    always_syncs = False

    def __init__(self, schema: str) -> None:
        self.schema = schema
        self.migrated = False
        self.refused = False
        self.retry_on_outage = False
        """Whether the owner waits for an outage to end. Any thread may change it."""

    @abstractmethod
    def begin(self, *, write: bool, sync: bool = True) -> float:
        """Returns the ledger's time. Write transactions run one at a time, across processes.

        Without `sync`, the commit may reach the disk only with a later one.
        """

    @abstractmethod
    def commit(self) -> None:
        """Durable once it returns. If it raises, nothing was committed."""

    @abstractmethod
    def rollback(self) -> None:
        """Never raises."""

    @abstractmethod
    def run(self, query: str, params: Params, batch: Sequence[Row] = ()) -> list[Row]:
        """Run one of the named queries."""

    @abstractmethod
    def run_sql(self, sql: str, params: Params) -> list[Row]:
        """Run SQL that is written like the named queries."""

    @abstractmethod
    def change(self, sql: str, params: Params) -> int:
        """Run a user's statement, and return how many rows it changed."""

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

    @abstractmethod
    def close(self) -> None: ...
