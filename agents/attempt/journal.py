"""An attempt's journal: what earlier attempts stored, and what this one has yet to store."""

import asyncio
import time
from collections import Counter
from functools import partial
from typing import Any

import msgspec

from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.store import attempts, journal
from fiamme.bus.store.journal import Entries
from fiamme.bus.store.spending import Spent
from fiamme.bus.store.work import Claim
from fiamme.protocols.replay import Key, Record


class Journal:
    # Class-level defaults keep a message with no steps cheap.
    unsaved: Entries | None = None
    _stored: asyncio.Task[dict[Key, Record]] | None = None
    _spends: Counter[str] | None = None
    """How often each amount has been spent since the first step."""
    _has_replayed = False
    _has_counted_reentry = False

    def __init__(self, claim: Claim, ledger: Ledger, version: str) -> None:
        self._claim, self._ledger, self._version = claim, ledger, version

    async def records(self) -> dict[Key, Record]:
        """What earlier attempts stored, by kind and name."""
        if self._claim.fence == 1:
            return {}
        self._stored = self._stored or asyncio.create_task(self._read())
        return await asyncio.shield(self._stored)

    async def _read(self) -> dict[Key, Record]:
        # As a write, it sees every write that this process has queued.
        read = partial(journal.read, seq=self._claim.seq, version=self._version)
        return await self._ledger.write(read)

    def _was_stored(self, kind: str, name: str) -> bool:
        read = self._stored
        return read is not None and read.done() and (kind, name) in read.result()

    def add(self, kind: str, name: str, value: bytes, started: float | None = None) -> None:
        self.add_record(self.new_record(kind, name, value, started))

    def new_record(self, kind: str, name: str, value: bytes, started: float | None) -> Record:
        now = time.time()
        return Record(self._claim.seq, kind, name, started or now, now, value)

    def add_record(self, record: Record) -> None:
        self._entries().records.append(record)

    def mark(self, kind: str, name: str) -> bool:
        """Record a bare fact. False if an earlier attempt has."""
        if self._was_stored(kind, name):
            return False
        self.add(kind, name, b"")
        return True

    def add_event(self, kind: str, detail: dict[str, Any]) -> None:
        text = msgspec.json.encode(detail).decode()
        self._entries().events.append((self._claim.seq, kind, time.time(), text))

    def passed_step(self, *, replayed: bool) -> None:
        """Call it after each step, effect or call."""
        self._has_replayed |= replayed
        if self._spends is None:
            self._spends = Counter()

    def spend(self, tokens: int, cost: float, by_period: list[Spent], *, inside_step: bool) -> bool:
        """False if an earlier attempt has counted this amount."""
        if self._spends is not None and not inside_step:
            # The code after a replayed step runs again, and reports that step's spending again.
            amount = f"{tokens} {cost!r}"
            self._spends[amount] += 1
            name = f"{amount} #{self._spends[amount]}"
            if not self.mark("spend", name) and self._has_replayed:
                return False
        entries = self._entries()
        entries.tokens += tokens
        entries.cost += cost
        entries.spent += by_period
        return True

    @property
    def has_counted_reentry(self) -> bool:
        return self._has_counted_reentry or self._was_stored("spend", "reentry")

    def count_reentry(self) -> None:
        """Count that this message re-entered its handler, once across all attempts."""
        if not self.has_counted_reentry:
            self.add("spend", "reentry", b"")
            self._entries().reentries = 1
            self._has_counted_reentry = True

    @property
    def has_parked(self) -> bool:
        """An earlier attempt left its process in order to wait."""
        return self._was_stored("parked", "")

    def mark_parked(self) -> None:
        self.mark("parked", "")

    def take(self) -> Entries | None:
        """The unsaved entries, for the caller to write."""
        entries, self.unsaved = self.unsaved, None
        return entries

    def put_back(self, entries: Entries | None) -> None:
        """The caller's write failed."""
        self.unsaved = entries

    async def save(self) -> bool:
        """False if the claim is lost."""
        return await self._ledger.submit(attempts.checkpoint, (self._claim, self.take()))

    def _entries(self) -> Entries:
        self.unsaved = self.unsaved or Entries()
        return self.unsaved
