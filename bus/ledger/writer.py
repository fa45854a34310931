"""One connection and its thread, which commit a group of requests in one transaction."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from fiamme.protocols.errors import FiammeError, LedgerError
from fiamme.protocols.secrets import redact
from fiamme.protocols.text import describe_error

from .database import Damaged, Database, Unavailable
from .transaction import Event, Transaction, transact
from .user_sql import StatementFailed

R = TypeVar("R")

TURNS_SECONDS = 300.0

Operation = Callable[[Transaction, list[Any]], list[Any]]
"""Takes every queued item of its kind at once, and gives a result for each."""


class Owner(Protocol):
    """The worker that writes through a ledger."""

    id: str

    def before_commit(self, tx: Transaction) -> None: ...


class Request(Struct):
    operation: Operation
    item: Any
    done: asyncio.Future[Any]
    provisional: bool = False
    optional: bool = False
    """It fails if the ledger is unavailable to it, where other requests wait."""
    alone: bool = False
    """In a lane, it shares its transaction with no other request."""


class Outcome(NamedTuple):
    requests: list[Request]
    results: list[Any] | Exception
    events: list[Event] = []  # noqa: RUF012

    def parts(self) -> list[list[Request]]:
        """If one member may have failed the group, the smaller groups to try next."""
        requests, error = self.requests, self.results
        if len(requests) == 1 or isinstance(error, list | Unavailable | Damaged):
            return []
        if isinstance(error, StatementFailed) and error.timed_out:  # each halving would wait again
            return [[request] for request in requests]
        return [requests[: len(requests) // 2], requests[len(requests) // 2 :]]


class Turns:
    """Whether a lane's statements have lately deadlocked, as they do on a few shared rows.

    Such lanes commit one at a time, across all replicas. Other lanes never wait for them.
    """

    _until = 0.0

    @property
    def needed(self) -> bool:
        return time.monotonic() < self._until

    def start(self) -> None:
        self._until = time.monotonic() + TURNS_SECONDS


class Writer:
    def __init__(self, database: Database, location: str, owner: Owner | None) -> None:
        self.database, self._location, self._owner = database, location, owner
        self._thread = ThreadPoolExecutor(1, "fiamme-ledger")

    def call(self, function: Callable[..., R], *args: Any) -> asyncio.Future[R]:
        """Run it in the writer's thread."""
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    async def close(self) -> None:
        await self.call(self.database.close)
        self._thread.shutdown()

    def commit_in_order(self, requests: list[Request]) -> list[Outcome]:
        """A group that fails is split until the culprit is alone."""
        outcome = self.commit(requests)
        return [o for part in outcome.parts() for o in self.commit_in_order(part)] or [outcome]

    def commit_in_lane(self, requests: list[Request], turns: Turns) -> Outcome:
        was_in_turn = turns.needed
        outcome = self.commit(requests, turns)
        error = outcome.results
        if was_in_turn or not (isinstance(error, StatementFailed) and error.timed_out):
            return outcome
        if len(requests) == 1 and not turns.needed:
            return outcome
        # A group gives up before the server finds a deadlock. If it passes in turn, it was in one.
        trial = Turns()
        trial.start()
        outcome = self.commit(requests, trial)
        if isinstance(outcome.results, list):
            turns.start()
        return outcome

    def commit(self, requests: list[Request], turns: Turns | None = None) -> Outcome:
        owner = self._owner
        groups: dict[Operation, list[Request]] = {}
        for request in requests:
            groups.setdefault(request.operation, []).append(request)

        def run_all(tx: Transaction) -> list[Any]:
            tx.alone = len(requests) == 1
            if turns and turns.needed:
                tx.database.take_turn()
            results = []
            try:
                for operation, members in groups.items():
                    results += operation(tx, [member.item for member in members])
                tx.finish()
            except StatementFailed as error:
                if turns and error.deadlocked:
                    turns.start()
                raise
            if owner:
                owner.before_commit(tx)
            return results

        sync = not all(request.provisional for request in requests)
        try:
            results, tx = transact(self.database, run_all, owner.id if owner else None, sync=sync)
        except Exception as error:
            return Outcome(requests, self._explained(error))
        return Outcome([m for members in groups.values() for m in members], results, tx.events)

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, FiammeError):
            return error
        explained = LedgerError(
            f"the ledger {redact(self._location)} refused a write: {describe_error(error)}"
        )
        explained.__cause__ = error
        return explained
