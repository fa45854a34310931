"""Giving each operation's outcome its place in the order, and waiting for that place."""

import asyncio
from collections.abc import Callable, Mapping

from fiamme.protocols.replay import Key, Record

from .failures import Failure
from .order import Order, Place
from .under_way import UnderWay
from .visit import Visit


class Turns:
    def __init__(
        self, order: Order, under_way: UnderWay, put_off: Callable[[Visit, Place], bool]
    ) -> None:
        """`put_off` is asked to put off a cancellation. It gives False if it cannot."""
        self._order, self._under_way, self._put_off = order, under_way, put_off

    def load(self, records: Mapping[Key, Record], failures: Mapping[Key, Failure]) -> None:
        places = [place for failure in failures.values() for place in failure.places]
        for key, record in records.items():
            # A result that was cancelled before its turn never reached the handler.
            failed = failures[key].places if key in failures else []
            if record.position and not (failed and failed[-1].position > record.position):
                places.append(place_of(record))
        self._order.load(
            places, max(max(r.position or 0, r.follows or 0) for r in records.values())
        )
        self._under_way.load(records)

    @property
    def is_behind_acts(self) -> bool:
        """Whether a recorded outcome that an act was based on has yet to pass."""
        return self._order.is_behind(range(self._under_way.acted_on + 1))

    async def deliver(self, visit: Visit, place: Place, *, may_move: bool = True) -> Place:
        """Wait for the outcome's turn. Gives the place to record."""
        order = self._order
        try:
            if not order.is_new(place):
                await self.wait_for_recorded(visit, place)
                return order.deliver(place)
            if order.is_behind(acted_on := self._under_way.comes_after(visit)):
                order.leave(place)  # other new outcomes need not wait with it
                await order.wait_for_recorded(acted_on)
                place = order.new(place.follows, place.lead)
            await order.wait_for_turn(place)
            return order.deliver(place, may_move=may_move)
        finally:
            order.leave(place)

    async def wait_for_recorded(self, visit: Visit, place: Place) -> None:
        """A stored outcome may wait longer than it did, and a timeout must not end that wait."""
        while True:
            try:
                return await self._order.wait_for_turn(place)
            except asyncio.CancelledError:
                is_timeout = self._order.is_stalled and not self._order.has_just_delivered
                may_be_a_loser = place.position > self._under_way.acted_on and not is_timeout
                if may_be_a_loser or not self._put_off(visit, place):
                    raise


def place_of(record: Record) -> Place:
    return Place(record.position or 0, record.follows or 0, record.lead or 0.0)
