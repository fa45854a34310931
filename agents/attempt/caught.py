"""The failures that operations have handed to the handler, and saving those that it acts on."""

from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from fiamme.protocols.replay import FAILURE, Key, Record

from .failures import Failure, raises_again
from .journal import Journal
from .order import Place

MOST_EARLIER = 20


@dataclass
class Tries:
    """One operation's failures in this attempt."""

    error: BaseException
    cancelled_after: float | None
    times: int = 0
    earlier: list[Failure] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)

    def last(self, act: Key) -> Failure:
        failure = Failure.of(self.error, act, self.times)
        failure.cancelled_after = self.cancelled_after
        return failure


class Caught:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._tries: dict[Key, Tries] = {}
        self.stored: dict[Key, Failure] = {}
        self.unsaved: set[Key] = set()

    def load(self, record: Record) -> None:
        kind, _, name = record.name.partition(" ")
        self.stored[kind, name] = msgspec.json.decode(record.value, type=Failure)

    def times(self, key: Key) -> int:
        return self._tries[key].times if key in self._tries else 0

    def add(self, key: Key, error: BaseException, cancelled_after: float | None) -> Tries:
        tries = self._tries.setdefault(key, Tries(error, cancelled_after))
        if tries.times and len(tries.earlier) < MOST_EARLIER and repr(tries.error) != repr(error):
            tries.earlier.append(tries.last(key))
        tries.error, tries.cancelled_after, tries.times = error, cancelled_after, tries.times + 1
        if key not in self.stored or tries.times > self.stored[key].times:
            self.unsaved.add(key)
        return tries

    def save(self, act: Key, *, delayed: bool) -> None:
        while self.unsaved:
            tries = self._tries[key := self.unsaved.pop()]
            failure = self.stored[key] = tries.last(act)
            failure.places, failure.delayed = [*tries.places], delayed
            failure.whole &= len(tries.earlier) < MOST_EARLIER  # it may stand for other errors
            failure.earlier = [replace(each, act=act) for each in tries.earlier]
            self._journal.add(FAILURE, " ".join(key), msgspec.json.encode(failure))

    def forget(self, key: Key) -> None:
        self._journal.add(FAILURE, " ".join(key), b"")

    def given_up_with(self, final: BaseException) -> list[Key]:
        """The operations whose failure `final` raises again and, if any, those cancelled."""
        every = self._tries.items()
        again = {key for key, tries in every if tries.error is final} or {
            key for key, tries in every if raises_again(final, tries.error)
        }
        return [key for key, tries in every if again and (key in again or tries.cancelled_after)]
