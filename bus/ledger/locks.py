"""Locks on keys, for PostgreSQL's concurrent writers."""

from collections import Counter
from collections.abc import Iterable

from fiamme.protocols.wire.fingerprints import fingerprint

from .database import Database

MOST_KEYS = 64
"""The server's lock table is small. Past this many keys of a kind, the whole kind is locked."""


class Locks:
    """One transaction's locks. What it asked for is remembered when it runs again.

    A transaction waits only for its first locks, which it takes in order. If a later one is not
    free, it runs again and takes them all at once. So these locks alone never deadlock.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._wanted: dict[int, bool] = {}
        """By a lock's number, whether it is exclusive."""
        self._held: dict[int, bool] = {}
        self._keys: Counter[str] = Counter()

    def released(self) -> None:
        self._held = {}

    def take(self, kind: str, keys: Iterable[str], *, exclusive: bool) -> None:
        wanted, schema = self._wanted, self._database.schema
        numbers = {_number(schema, kind, key) for key in keys}
        self._keys[kind] += len(numbers - wanted.keys())
        whole_kind = wanted[_number(schema, kind)] = self._keys[kind] > MOST_KEYS
        for number in () if whole_kind else numbers:
            wanted[number] = exclusive or wanted.get(number, False)
        if missing := sorted((n, int(how)) for n, how in wanted.items() - self._held.items()):
            if self._held:
                self._database.expect(0, "try_locks", {}, missing)
            else:
                self._database.send("wait_for_locks", {}, missing)
            self._held = dict(wanted)


def _number(*parts: str) -> int:
    return int(fingerprint(*parts)[:15], 16)
