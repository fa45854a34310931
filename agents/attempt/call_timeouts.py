"""The record of each call's timeout, so that a restart neither extends it nor forgets its end."""

import time
from collections import Counter

import msgspec
from msgspec.structs import replace

from fiamme.protocols.errors import NoAnswer

from .failures import raises_again
from .journal import Journal

KIND = "timeout"


class Timing(msgspec.Struct, frozen=True):
    round: int = 0
    """How often the call has timed out and cancelled its sub-tasks."""
    since: float | None = None
    """When this round's wait began."""
    failures: int = 0
    """A replay raises `NoAnswer` until the call has failed this often in the attempt."""


class CallTimeouts:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._timings: dict[str, Timing] = {}
        self._errors: dict[str, NoAnswer] = {}
        self.raised: Counter[str] = Counter()

    async def load(self, name: str) -> Timing:
        if name not in self._timings:
            record = (await self._journal.records()).get((KIND, name))
            stored = msgspec.json.decode(record.value, type=Timing) if record else Timing()
            self._timings[name] = stored
        return self._timings[name]

    def start(self, name: str) -> float:
        """Returns when the wait began, which may be in an earlier attempt."""
        since = self._timings[name].since or time.time()
        self._change(name, since=since)
        return since

    def restart(self, name: str) -> None:
        """The wait ended in an incident. After a resume it gets its whole time again."""
        self._change(name, since=None)

    def expire(self, name: str, failures: int) -> None:
        self._change(name, round=self._timings[name].round + 1, since=None, failures=failures)

    def note_raised(self, name: str, error: NoAnswer) -> None:
        self._errors[name] = error
        self.raised[name] += 1

    def conclude(self, final: BaseException) -> None:
        """If the handler gave up because of a timeout, its next attempt calls again."""
        for name, error in self._errors.items():
            if raises_again(final, error):
                self._change(name, failures=0)

    def _change(self, name: str, **changes: float | None) -> None:
        timing = replace(self._timings[name], **changes)
        if timing != self._timings[name]:
            self._timings[name] = timing
            self._journal.add(KIND, name, msgspec.json.encode(timing))
