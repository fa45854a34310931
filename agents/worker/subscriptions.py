"""Keeping a consumer for each handler in every stream that could hold its subjects."""

import asyncio
import contextlib
import logging
from functools import partial

import anyio

from fiamme.agents.attempt.services import Services
from fiamme.bus.background import Background
from fiamme.bus.broker.bindings import Binding, bindings
from fiamme.bus.broker.consumer import ACK_WAIT_SECONDS, PullConsumer
from fiamme.bus.store.tenants import shut_out_first_release
from fiamme.protocols.errors import FiammeError
from fiamme.protocols.settings.rules import Rules

from .intake import Intake
from .queue import HandlerQueue
from .registration import Registration
from .scheduler import Scheduler

log = logging.getLogger("fiamme")

DRAIN_CHECK_SECONDS = 3.0


class Subscriptions:
    def __init__(
        self, services: Services, scheduler: Scheduler, registration: Registration
    ) -> None:
        self._registration = registration
        self._services, self._scheduler, self._broker = services, scheduler, services.broker
        self._intakes: dict[HandlerQueue, dict[tuple[str, str], Intake]] = {
            queue: {} for queue in scheduler.queues.values() if not queue.handler.schedule
        }
        self._changed = asyncio.Event()
        self._follower: anyio.CancelScope | None = None
        self._followed: Rules | None = None
        self._takes_v2 = self._warned = False

    @property
    def is_behind(self) -> bool:
        """The v2 subjects are new, and their consumers have yet to start."""
        return self._broker.streams.rules.v2 and not (self._followed and self._followed.v2)

    def consumers(self) -> list[PullConsumer]:
        return [intake.consumer for each in self._intakes.values() for intake in each.values()]

    def unpaused_consumers(self) -> list[PullConsumer]:
        unpaused = (each for queue, each in self._intakes.items() if not queue.paused)
        return [intake.consumer for each in unpaused for intake in each.values()]

    async def start(self, background: Background) -> None:
        self._broker.on_rules.add(self._changed.set)
        await self._update()
        self._follower = background.start(self._follow_rules, "subscriptions")
        for queue in self._intakes:
            if queue.handler.debounce:
                background.start(partial(self._catch_up, queue), "catching up")

    async def stop(self) -> None:
        """Messages on their way are still claimed, so the next worker need not wait for them."""
        self._broker.on_rules.discard(self._changed.set)
        if self._follower:
            self._follower.cancel()
        for consumer in self.consumers():
            consumer.stop()
        try:
            await self._broker.connection.sync()
        finally:
            for intakes in self._intakes.values():
                for intake in intakes.values():
                    intake.close()

    def pull(self, queue: HandlerQueue) -> None:
        for intake in self._intakes.get(queue, {}).values():
            intake.consumer.pull()

    async def _catch_up(self, queue: HandlerQueue) -> None:
        """What was on its way to a dead worker comes again after the acknowledgement wait."""
        while await queue.behind.wait():
            with anyio.move_on_after(ACK_WAIT_SECONDS + 1), contextlib.suppress(FiammeError):
                for intake in [] if queue.paused else list(self._intakes[queue].values()):
                    await intake.consumer.catch_up()
            queue.behind.clear()
            self._scheduler.advance(queue)

    async def _follow_rules(self) -> None:
        streams = self._broker.streams
        while True:
            # Our consumers leave a user's stream soon after its rule is turned off.
            draining = any(rule.until and rule.stream for rule in streams.rules.plain)
            polling = draining or (streams.rules.v2 and not self._takes_v2)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(DRAIN_CHECK_SECONDS if polling else None):
                    await self._changed.wait()
            self._changed.clear()
            try:
                if draining:
                    await streams.drop_drained()
                await self._update()
                await self._registration.refresh()
            except FiammeError as error:
                self._broker.connection.log_once(f"cannot follow the new rules yet: {error}")
                await asyncio.sleep(1)
                self._changed.set()

    async def _update(self) -> None:
        """One consumer that cannot start does not keep the others from starting."""
        names, rules, errors = self._broker.names, self._broker.streams.rules, []
        if rules.v2 and not self._takes_v2:
            await self._check_replicas()
        for queue, intakes in self._intakes.items():
            record = self._registration.records[queue.agent.spec.name]
            needed = bindings(names, rules, record, queue.handler.pattern)
            needed = [binding for binding in needed if self._takes_v2 or not binding.v2]
            wanted = {(binding.stream, binding.consumer): binding for binding in needed}
            for key in intakes.keys() - wanted.keys():
                await self._remove(intakes.pop(key))
            for key, binding in wanted.items():
                try:
                    intakes[key] = intakes.get(key) or await self._add(queue, binding)
                    intakes[key].follow(binding)
                except FiammeError as error:
                    errors.append(error)
                    if not self._broker.connection.up.is_set():
                        raise
        self._followed = rules
        if errors:
            raise errors[0]

    async def _check_replicas(self) -> None:
        """A replica of 0.1.0 could claim any message that this worker puts in their ledger."""
        self._takes_v2 = await self._services.ledger.write(shut_out_first_release)
        if not (self._takes_v2 or self._warned):
            self._warned = True
            log.warning(
                "messages with a tenant or a delay wait in the broker while a worker of Fiamme "
                "0.1.0 uses this ledger; upgrade it"
            )

    async def _add(self, queue: HandlerQueue, binding: Binding) -> Intake:
        intake = Intake(self._services, self._scheduler, queue, binding)
        await intake.consumer.start()
        return intake

    async def _remove(self, intake: Intake) -> None:
        consumer = intake.consumer
        intake.close()
        if intake.binding.plain:  # it may have recreated itself before this process saw the change
            await self._broker.jetstream.delete_consumer(consumer.stream, consumer.consumer)
