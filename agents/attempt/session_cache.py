"""What this worker last read about sessions, so that a check before a step needs no query."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from fiamme.bus.store.events import UsageRead
from fiamme.protocols.loops.budgets import Usage
from fiamme.protocols.wire.verdicts import Verdict

K = TypeVar("K")
V = TypeVar("V")

REMEMBERED = 20_000
NO_USAGE = Usage()


class Tally(dict[str, int]):
    """Counts by session. A count of zero takes no memory."""

    def add(self, session: str, change: int) -> None:
        if count := self.pop(session, 0) + change:
            self[session] = count

    @contextmanager
    def counting(self, session: str) -> Iterator[None]:
        self.add(session, 1)
        try:
            yield
        finally:
            self.add(session, -1)


class SessionCache:
    """Every claim, step and commit refreshes it, so a queued message sees a hold in time."""

    def __init__(self) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.usage: dict[tuple[str, float], UsageRead] = {}
        # Attempts that are under way in this worker, and that the ledger has not counted yet.
        self.running = Tally()
        self.reentering = Tally()
        self.stopping = Tally()

    def add_verdict(self, verdict: Verdict) -> None:
        if verdict.supersedes(self.verdicts.get(verdict.scope)):
            _remember(self.verdicts, verdict.scope, verdict)

    def add_usage(self, read: UsageRead) -> None:
        if read.usage == NO_USAGE:  # as with most parked sessions, which should cost no memory
            self.usage.pop((read.session, read.begun), None)
        else:
            _remember(self.usage, (read.session, read.begun), read)


def _remember(table: dict[K, V], key: K, value: V) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > REMEMBERED:
        for oldest in list(table)[: REMEMBERED // 4]:
            del table[oldest]
