"""The ledger for code with no event loop."""

import os
import threading
import time
from collections.abc import Callable
from typing import Self, TypeVar

from .database import Locked
from .migrations import connect, migrate
from .transaction import Transaction, read, transact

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
        return _when_unlocked(lambda: self._read(logic))

    def write(self, logic: Callable[[Transaction], R]) -> R:
        return _when_unlocked(lambda: self._write(logic))

    def _read(self, logic: Callable[[Transaction], R]) -> R:
        with self._lock:
            return read(self._database, logic, self._owner)

    def _write(self, logic: Callable[[Transaction], R]) -> R:
        with self._lock:
            return transact(self._database, logic, self._owner)[0]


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
