"""The order in which results and failures reach a handler, the same in every attempt.

Outcomes that overlapped are delivered one at a time. Each waits only for earlier ones, so they
cannot wait for each other in a circle.
"""

import asyncio
import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from heapq import heappop, heappush
from typing import NamedTuple

from fiamme.protocols.replay import SPACING

TURNS_BETWEEN_OUTCOMES = 10
"""Turns of the event loop in which an outcome can wake every task that waits for it."""
REACTION_SECONDS = 0.1
"""A cancellation that comes this soon after an outcome is taken as the handler's answer to it."""
SHARE_OF_GAP = 1024
"""An outcome that goes between two others takes a small part of the gap, since more may follow."""


class Place(NamedTuple):
    position: int
    follows: int
    """The highest position that had been delivered when the operation began."""
    lead: float
    """How many seconds into its attempt the operation began."""


class Order:
    def __init__(self, until_begun: Callable[[asyncio.Event, float], Awaitable[bool]]) -> None:
        """`until_begun` takes an event and a lead. It gives False if the event will not be set."""
        self._until_begun = until_begun
        self.delivered = self._deliveries = 0
        self._delivered_at = -math.inf
        self._last_recorded = self._last = self._latest_new = 0
        self._recorded: list[Place] = []
        self._spaced: list[Place] = []
        """The recorded places that were not put between others."""
        self._previous: dict[int, int] = {}
        """For each new position, the new one before it."""
        self._begun: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._passed: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._passed_or_slow: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._replaying: list[Place] = []
        """A heap of the recorded places that have begun, topped by one that has not passed."""

    def load(self, places: Iterable[Place], highest: int) -> None:
        self._recorded = sorted(places)
        self._spaced = [place for place in self._recorded if not place.position % SPACING]
        self._last_recorded = self._last = max([highest, *(p.position for p in self._recorded)])

    def begin(self, recorded: Place) -> Place:
        self._begun[recorded.position].set()
        if not self._passed[recorded.position].is_set():
            heappush(self._replaying, recorded)
        return recorded

    def mark_slow(self, recorded: Place) -> None:
        """It runs again, or waits to be cancelled."""
        self._passed_or_slow[recorded.position].set()

    @property
    def is_replaying(self) -> bool:
        return bool(self._replaying)

    @property
    def is_stalled(self) -> bool:
        """The next recorded outcome waits for the handler, or for real work."""
        if not self._replaying:
            return False
        first = self._replaying[0]
        before = self._expected_before(first)
        is_early = before is not None and not self._begun[before.position].is_set()
        return is_early or self._passed_or_slow[first.position].is_set()

    @property
    def has_just_delivered(self) -> bool:
        return time.monotonic() - self._delivered_at < REACTION_SECONDS

    def is_behind(self, positions: range) -> bool:
        """Whether the last recorded outcome among them has yet to pass."""
        last = _last_in(self._recorded, positions)
        return last is not None and not self._passed[last.position].is_set()

    def new(self, follows: int, lead: float, *, queues: bool = True) -> Place:
        """A cancellation takes a place, but does not queue for it."""
        position = self._next_position()
        if queues:
            self._previous[position], self._latest_new = self._latest_new, position
        return Place(position, follows, lead)

    def is_new(self, place: Place) -> bool:
        return place.position > self._last_recorded

    async def wait_for_turn(self, place: Place) -> None:
        is_new = self.is_new(place)
        is_early = self.is_replaying if is_new else self.is_behind(_overlapped_by(place))
        seen = None if is_early or self.delivered > place.follows else self._deliveries
        if not is_new:
            await self._wait_for(self._expected_before(place))
        while (earlier := self._earlier_than(place)) or seen != self._deliveries:
            if earlier:
                await earlier.wait()
            seen = self._deliveries
            await let_others_run()

    async def wait_for_recorded(self, positions: range) -> None:
        await self._wait_for(_last_in(self._recorded, positions))

    def _expected_before(self, recorded: Place) -> Place | None:
        """What a later attempt put in front of it may belong to that attempt alone."""
        among = self._recorded if recorded.position % SPACING else self._spaced
        return _last_in(among, _overlapped_by(recorded))

    async def _wait_for(self, before: Place | None) -> None:
        if before and await self._until_begun(self._begun[before.position], before.lead):
            await self._passed[before.position].wait()

    def _earlier_than(self, place: Place) -> asyncio.Event | None:
        """A new outcome passes a stalled replay, which may wait for the code that follows it."""
        first = self._replaying[0].position if self._replaying else None
        if not self.is_new(place):
            # The one before it may have been a cancellation, which passes out of turn.
            return self._passed[first] if first and first < place.position else None
        while previous := self._previous[place.position]:
            if not self._passed[previous].is_set():
                return self._passed[previous]
            self._previous[place.position] = self._previous[previous]  # it may have left early
        return self._passed_or_slow[first] if first and not self.is_stalled else None

    def deliver(self, place: Place, *, may_move: bool = True) -> Place:
        """Gives the place to record. A new outcome goes right after the last one delivered."""
        self.leave(place)
        if may_move and self.is_new(place):
            index = bisect_left(self._recorded, (self.delivered + 1,))
            overtaken = self._recorded[index : index + 1]
            if overtaken and (gap := overtaken[0].position - self.delivered) > 1:
                place = place._replace(position=self.delivered + max(gap // SHARE_OF_GAP, 1))
        self.delivered = max(self.delivered, place.position)
        self._deliveries, self._delivered_at = self._deliveries + 1, time.monotonic()
        return place

    def leave(self, place: Place | None) -> None:
        if place:
            self._passed[place.position].set()
            self._passed_or_slow[place.position].set()
            while self._replaying and self._passed[self._replaying[0].position].is_set():
                heappop(self._replaying)

    def _next_position(self) -> int:
        self._last += SPACING - self._last % SPACING
        return self._last


def _overlapped_by(place: Place) -> range:
    return range(place.follows + 1, place.position)


def _last_in(places: list[Place], positions: range) -> Place | None:
    index = bisect_left(places, (positions.stop,))
    last = places[index - 1] if index else None
    return last if last and last.position in positions else None


async def let_others_run(until: Callable[[], bool] = lambda: False) -> None:
    for _ in range(TURNS_BETWEEN_OUTCOMES):
        if until():
            return
        await asyncio.sleep(0)
