"""Operations that were unfinished when the handler acted on the results of others.

When they finish in a later attempt, they come after those results.
"""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate

from fiamme.protocols.replay import ACTS, UNDER_WAY, Key, Record, describe

from .journal import Journal
from .visit import Visit


class UnderWay:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._records: Mapping[Key, Record] = {}
        self._saved: set[str] = set()
        self._unsaved: dict[Key, Visit] = {}
        """In the order in which they began."""
        self._acts_began: list[float] = []
        self._acted_on_since = [0]
        """For each of those times, the highest position that acts from then on were based on."""

    def load(self, records: Mapping[Key, Record]) -> None:
        self._records = records
        self._saved = {r.name for r in records.values() if r.kind == UNDER_WAY and r.value}
        acts = sorted((r.started, r.follows or 0) for r in records.values() if r.kind in ACTS)
        self._acts_began = [started for started, _ in acts]
        self._acted_on_since = [*accumulate((last for _, last in acts[::-1]), max, initial=0)][::-1]

    @property
    def acted_on(self) -> int:
        """The highest position that had reached the handler when a recorded act began."""
        return self._acted_on_since[0]

    def add(self, visit: Visit) -> None:
        self._unsaved[visit.key] = visit

    def discard(self, visit: Visit) -> None:
        self._unsaved.pop(visit.key, None)

    def save_beside(self, act: Visit) -> None:
        """Record those that began before a result which the act may be based on."""
        while self._unsaved:
            first = next(iter(self._unsaved.values()))
            if (first.follows or 0) >= (act.follows or 0):
                return
            self.discard(first)
            if (name := describe(first.key)) not in self._saved:
                self._saved.add(name)
                self._journal.add(UNDER_WAY, name, b"1", first.started)

    def forget(self) -> None:
        """The handler gave up, so the next attempt may never come to those results."""
        while self._saved:
            self._journal.add(UNDER_WAY, self._saved.pop(), b"")

    def was(self, key: Key) -> Record | None:
        """The record of an earlier attempt, if it still counts."""
        record = self._records.get((UNDER_WAY, describe(key))) if self._records else None
        return record if record and record.value else None

    def comes_after(self, visit: Visit) -> range:
        """The positions that acts were based on while the operation was under way.

        Those are in other tasks. Any others may come later in its own.
        """
        if not (began := self.was(visit.key)):
            return range(0)
        last = self._acted_on_since[bisect_right(self._acts_began, began.started)]
        return range((visit.follows or 0) + 1, last + 1)
