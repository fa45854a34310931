"""A consumer for each handler in every class that could hold its subjects, as the rules change."""

import asyncio
import logging

from fiamme.bus.broker.consumer import PullConsumer
from fiamme.protocols.errors import BrokerError

from .intake import Intake
from .queue import Lane
from .runtime import Runtime

log = logging.getLogger("fiamme")


class Subscriptions:
    def __init__(self, runtime: Runtime, lanes: list[Lane]) -> None:
        self._runtime = runtime
        self.intakes: dict[Lane, dict[str, Intake]] = {
            lane: {} for lane in lanes if not lane.handler.schedule
        }
        self._changed = asyncio.Event()
        self._follower: asyncio.Task[None] | None = None
        for lane in self.intakes:
            lane.on_room = lambda lane=lane: self._pull(lane)  # type: ignore[misc]

    def feeds(self) -> list[PullConsumer]:
        return [intake.feed for intakes in self.intakes.values() for intake in intakes.values()]

    async def start(self) -> None:
        self._runtime.broker.on_rules.add(self._changed.set)
        await self._update()
        self._follower = self._runtime.start_duty(self._follow(), "subscriptions")

    async def stop(self) -> None:
        """What is on its way is still claimed, so that the next worker need not wait for it."""
        self._runtime.broker.on_rules.discard(self._changed.set)
        if self._follower:
            self._follower.cancel()
        feeds = self.feeds()
        for feed in feeds:
            feed.stop()
        try:
            await self._runtime.broker.connection.sync()
        finally:
            for feed in feeds:
                feed.close()

    async def _follow(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                await self._update()
            except BrokerError as error:
                log.warning("cannot follow the new rules yet: %s", error)
                await asyncio.sleep(1)
                self._changed.set()

    async def _update(self) -> None:
        rules = self._runtime.broker.streams.rules
        for lane, intakes in self.intakes.items():
            wanted = {rule.name: rule for rule in rules.holding(lane.handler.pattern)}
            for name in intakes.keys() - wanted.keys():
                intakes.pop(name).feed.close()
            for name, rule in wanted.items():
                if name not in intakes:
                    intake = Intake(lane, rule)
                    await intake.feed.start()
                    intakes[name] = intake
                intakes[name].follow(rule)

    def _pull(self, lane: Lane) -> None:
        for intake in self.intakes[lane].values():
            intake.feed.pull()
