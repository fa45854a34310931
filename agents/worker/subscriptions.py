"""Keeping a consumer for each handler in every stream that could hold its subjects."""

import asyncio
import logging

import anyio

from fiamme.agents.attempt.services import Services
from fiamme.bus.background import Background
from fiamme.bus.broker.consumer import PullConsumer
from fiamme.protocols.errors import BrokerError

from .intake import Intake
from .queue import HandlerQueue
from .scheduler import Scheduler

log = logging.getLogger("fiamme")


class Subscriptions:
    def __init__(self, services: Services, scheduler: Scheduler) -> None:
        self._services, self._scheduler, self._broker = services, scheduler, services.broker
        self._intakes: dict[HandlerQueue, dict[str, Intake]] = {
            queue: {} for queue in scheduler.queues.values() if not queue.handler.schedule
        }
        self._changed = asyncio.Event()
        self._follower: anyio.CancelScope | None = None

    def consumers(self) -> list[PullConsumer]:
        return [intake.consumer for each in self._intakes.values() for intake in each.values()]

    async def start(self, background: Background) -> None:
        self._broker.on_rules.add(self._changed.set)
        await self._update()
        self._follower = background.start(self._follow_rules, "subscriptions")

    async def stop(self) -> None:
        """Messages on their way are still claimed, so the next worker need not wait for them."""
        self._broker.on_rules.discard(self._changed.set)
        if self._follower:
            self._follower.cancel()
        consumers = self.consumers()
        for consumer in consumers:
            consumer.stop()
        try:
            await self._broker.connection.sync()
        finally:
            for consumer in consumers:
                consumer.close()

    def pull(self, queue: HandlerQueue) -> None:
        for intake in self._intakes.get(queue, {}).values():
            intake.consumer.pull()

    async def _follow_rules(self) -> None:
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
        rules = self._broker.streams.rules
        for queue, intakes in self._intakes.items():
            wanted = {rule.name: rule for rule in rules.holding(queue.handler.pattern)}
            for name in intakes.keys() - wanted.keys():
                intakes.pop(name).consumer.close()
            for name, rule in wanted.items():
                if name not in intakes:
                    intake = Intake(self._services, self._scheduler, queue, rule)
                    await intake.consumer.start()
                    intakes[name] = intake
                intakes[name].follow(rule)
