"""Operations that were unfinished when the handler acted on the results of others.

When they finish in a later attempt, they come after those results.
"""

from collections.abc import Mapping

from fiamme.protocols.replay import ACTS, FAILURE, STEP, UNDER_WAY, Key, Record

from .journal import Journal
from .visit import Visit


class UnderWay:
    """An act has a record from its start. A step gets one only if an act begins beside it."""

    def __init__(self, version: str) -> None:
        self._version = version
        self.records: Mapping[Key, Record] = {}
        self._unsaved: dict[Key, Visit] = {}

    def add(self, visit: Visit) -> None:
        kind, name = visit.key
        if kind == STEP and visit.follows is not None and (UNDER_WAY, name) not in self.records:
            self._unsaved[visit.key] = visit

    def discard(self, visit: Visit) -> None:
        self._unsaved.pop(visit.key, None)

    def save(self, journal: Journal) -> None:
        while self._unsaved:
            (_, name), step = self._unsaved.popitem()
            journal.add(UNDER_WAY, name, b"", step.started)

    def comes_after(self, visit: Visit) -> range:
        """The positions that this code had acted on while the operation was under way.

        Those are in other tasks. Any others may be behind it, or on a branch that was given up.
        """
        kind, name = visit.key
        began = self.records.get((UNDER_WAY, name) if kind == STEP else visit.key)
        if not (visit.is_new and began) or (FAILURE, f"{kind} {name}") in self.records:
            return range(0)
        acts = (r for r in self.records.values() if r.kind in ACTS and r.started > began.started)
        follows = (act.follows or 0 for act in acts if not act.is_from_other_code(self._version))
        return range((visit.follows or 0) + 1, max(follows, default=0) + 1)
