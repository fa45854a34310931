"""The ledger for code with no event loop."""

import os
import threading
import time
from collections.abc import Callable
from typing import Self, TypeVar

from .database import Locked
from .migrations import connect, migrate
from .transaction import Transaction

R = TypeVar("R")

LOCK_WAIT_SECONDS = 30.0


class SyncLedger:
    """One blocking connection, which threads use one at a time."""

    def __init__(self, location: str, namespace: str) -> None:
        self.location = location
        self._owner = os.urandom(8).hex()
        self._database = connect(location, namespace)
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        try:
            _when_unlocked(lambda: migrate(self._database, self.location))
        except BaseException:
            self._database.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._database.close()

    def read(self, logic: Callable[[Transaction], R]) -> R:
        return _when_unlocked(lambda: self._transact(logic, write=False))

    def write(self, logic: Callable[[Transaction], R]) -> R:
        return _when_unlocked(lambda: self._transact(logic, write=True))

    def _transact(self, logic: Callable[[Transaction], R], *, write: bool) -> R:
        database = self._database
        with self._lock:
            try:
                tx = Transaction(database, database.begin(write=write), self._owner)
                result = logic(tx)
                tx.commit()
            except BaseException:
                database.rollback()
                raise
        return result


def _when_unlocked(attempt: Callable[[], R]) -> R:
    """Jobs that cron starts in the same second all want the ledger at once."""
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            return attempt()
        except Locked:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
