"""The order in which results and failures reach a handler, the same in every attempt.

Outcomes that overlapped are delivered one at a time. Each waits only for earlier ones, so they
cannot wait for each other in a circle.
"""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from heapq import heappop, heappush
from typing import NamedTuple

TURNS_BETWEEN_OUTCOMES = 10
"""Turns of the event loop in which an outcome can wake every task that waits for it."""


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
        self.delivered = self._last = self._latest_new = 0
        self._recorded: list[Place] = []
        self._previous: dict[int, int] = {}
        """For each new position, the new one before it."""
        self._begun: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._passed: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._passed_or_slow: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._replaying: list[Place] = []
        """A heap of the recorded places that have begun, topped by one that has not passed."""

    def load(self, places: Iterable[Place], highest: int) -> None:
        self._recorded = sorted(places)
        self._last = max([highest, *(place.position for place in self._recorded)])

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
        position, follows, _ = self._replaying[0]
        before = self._last_in(range(follows + 1, position))
        is_early = before is not None and not self._begun[before.position].is_set()
        return is_early or self._passed_or_slow[position].is_set()

    def is_behind(self, positions: range) -> bool:
        """Whether the last recorded outcome among them has yet to pass."""
        last = self._last_in(positions)
        return last is not None and not self._passed[last.position].is_set()

    async def catch_up(self, positions: range) -> None:
        """Wait for those outcomes, and then for as long as the replay keeps moving.

        A stalled replay may be waiting for the code that follows the caller.
        """
        if self.is_behind(positions):
            await self._wait_for_recorded(positions)
        while self._replaying and not self.is_stalled:
            await self._passed_or_slow[self._replaying[0].position].wait()
            await let_others_run()

    def new(self, follows: int, lead: float, *, queues: bool = True) -> Place:
        """A cancellation takes a place, but does not queue for it."""
        self._last += 1
        if queues:
            self._previous[self._last], self._latest_new = self._latest_new, self._last
        return Place(self._last, follows, lead)

    def is_new(self, place: Place) -> bool:
        return place.position in self._previous

    async def wait_for_turn(self, place: Place) -> None:
        if self.is_new(place):
            if (previous := self._previous[place.position]) > place.follows:
                await self._passed[previous].wait()
            if max(previous, self.delivered) > place.follows:
                await let_others_run()
        else:
            await self._wait_for_recorded(range(place.follows + 1, place.position))
            # The one before it may be a cancellation, which passes out of turn.
            while self._replaying and (first := self._replaying[0].position) < place.position:
                await self._passed[first].wait()
                await let_others_run()

    async def _wait_for_recorded(self, positions: range) -> None:
        if before := self._last_in(positions):
            if await self._until_begun(self._begun[before.position], before.lead):
                await self._passed[before.position].wait()
            await let_others_run()

    def _last_in(self, positions: range) -> Place | None:
        index = bisect_left(self._recorded, (positions.stop,))
        last = self._recorded[index - 1] if index else None
        return last if last and last.position in positions else None

    def leave(self, place: Place | None, *, delivered: bool = False) -> None:
        if place:
            self._passed[place.position].set()
            self._passed_or_slow[place.position].set()
            while self._replaying and self._passed[self._replaying[0].position].is_set():
                heappop(self._replaying)
            if delivered:
                self.delivered = max(self.delivered, place.position)


async def let_others_run(until: Callable[[], bool] = lambda: False) -> None:
    for _ in range(TURNS_BETWEEN_OUTCOMES):
        if until():
            return
        await asyncio.sleep(0)
