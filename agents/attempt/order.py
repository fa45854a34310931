"""The order in which results and failures reach a handler, the same in every attempt.

Outcomes that overlapped are delivered one at a time. Each waits only for the one before it, so
they cannot wait for each other in a circle.
"""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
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
        self._queued: set[int] = set()
        """Recorded positions that wait for their turn. New ones come after them."""

    def load(self, places: Iterable[Place], highest: int) -> None:
        self._recorded = sorted(places)
        self._last = max([highest, *(place.position for place in self._recorded)])

    def begin(self, recorded: Place) -> Place:
        self._begun[recorded.position].set()
        return recorded

    def new(self, follows: int, lead: float, *, queues: bool = True) -> Place:
        """A cancellation takes a place, but does not queue for it."""
        self._last += 1
        if queues:
            self._previous[self._last], self._latest_new = self._latest_new, self._last
        return Place(self._last, follows, lead)

    async def wait_for_turn(self, place: Place) -> None:
        if place.position in self._previous:
            for position in list(self._queued):
                await self._passed[position].wait()
            if (previous := self._previous[place.position]) > place.follows:
                await self._passed[previous].wait()
                await let_others_run()
        elif index := bisect_left(self._recorded, (place.position,)):
            before = self._recorded[index - 1]
            if before.position > place.follows:
                self._queued.add(place.position)
                if await self._until_begun(self._begun[before.position], before.lead):
                    await self._passed[before.position].wait()
                await let_others_run()

    def leave(self, place: Place | None, *, delivered: bool = False) -> None:
        if place:
            self._queued.discard(place.position)
            self._passed[place.position].set()
            if delivered:
                self.delivered = max(self.delivered, place.position)


async def let_others_run(until: Callable[[], bool] = lambda: False) -> None:
    for _ in range(TURNS_BETWEEN_OUTCOMES):
        if until():
            return
        await asyncio.sleep(0)
