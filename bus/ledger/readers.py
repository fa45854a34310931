"""Reading a ledger beside its writer: a few threads, each with a connection of its own."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .database import Database
from .migrations import connect
from .transaction import Transaction, read

R = TypeVar("R")


class Readers:
    def __init__(self, location: str, namespace: str, most: int) -> None:
        self._location, self._namespace = location, namespace
        self._threads = ThreadPoolExecutor(most, "fiamme-reader")
        self._local = threading.local()
        self._databases: list[Database] = []

    async def read(self, logic: Callable[[Transaction], R]) -> R:
        """Run `logic` on one snapshot."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._read, logic)

    def close(self) -> None:
        """Blocks until running reads have ended."""
        self._threads.shutdown(cancel_futures=True)
        for database in self._databases:
            database.close()

    def _read(self, logic: Callable[[Transaction], R]) -> R:
        database: Database | None = getattr(self._local, "database", None)
        if database is None:
            database = self._local.database = connect(self._location, self._namespace)
            self._databases.append(database)
        return read(database, logic)
