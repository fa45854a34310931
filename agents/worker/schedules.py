"""`@agent.every`: a tick becomes a message in the transaction that records it."""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from fiamme.agents.attempt.services import Services
from fiamme.agents.handler import Schedule, Tick
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import claims, schedules
from fiamme.bus.store.claims import InboundMessage, Subscription
from fiamme.protocols.calendar.ticks import Cron
from fiamme.protocols.codec.content import JSON
from fiamme.protocols.wire import headers, identity
from fiamme.protocols.wire.fingerprints import fingerprint

from .queue import HandlerQueue

log = logging.getLogger("fiamme")

MOST_AT_ONCE = 200
LONGEST_SLEEP = 30.0  # the clock can jump, and a machine can be suspended


class Ticker:
    def __init__(self, services: Services, queue: HandlerQueue, schedule: Schedule) -> None:
        self.agent, self.handler = queue.agent.spec.name, queue.handler
        self.cron = Cron(schedule.cron, schedule.timezone or services.settings.timezone)
        self._services, self._schedule = services, schedule
        self._awake_since: float | None = None

    async def run(self, accepting: Callable[[], bool]) -> None:
        while accepting():
            await asyncio.sleep(min(await self.tick(), LONGEST_SLEEP))

    async def tick(self) -> float:
        """Start what is due. Returns the time until the next tick."""
        return await self._services.ledger.write(self._tick)

    async def fire(self, tick: float) -> None:
        """Start the run for one tick, whether or not it is due."""
        await self._services.ledger.write(
            lambda tx: claims.receive(tx, [[self._message(tick, tx.now)]])
        )

    def _tick(self, tx: Transaction) -> float:
        self._awake_since = self._awake_since or tx.now
        last = schedules.last_tick(tx, self.agent, self._schedule.name)
        due = [] if last is None else self._due(last, tx.now)
        if last is None or due:
            last = due[-1] if due else tx.now
            schedules.record_tick(tx, self.agent, self._schedule.name, last)
        if self._schedule.missed == "skip":
            due = [tick for tick in due if tick >= self._awake_since]
        if due:
            claims.receive(tx, [[self._message(tick, tx.now) for tick in due]])
        return max(0.0, self.cron.after(last) - tx.now)

    def _due(self, last: float, now: float) -> list[float]:
        if self._schedule.missed == "all":
            ticks = [last]
            while len(ticks) <= MOST_AT_ONCE and (tick := self.cron.after(ticks[-1])) <= now:
                ticks.append(tick)
            return ticks[1:]
        latest = self.cron.latest(last, now)
        if latest is not None and (first := self.cron.after(last)) < latest:
            log.warning(
                '%s missed ticks of "%s" from %s on (missed="%s")',
                self.agent,
                self._schedule.cron,
                self.cron.local(first).isoformat(),
                self._schedule.missed,
            )
        return [] if latest is None else [latest]

    def _message(self, tick: float, now: float) -> InboundMessage:
        agent, subject = self.agent, self.handler.pattern
        moment = self.cron.local(tick)
        body = msgspec.json.encode(Tick(moment, self.cron.timezone))
        envelope = identity.task(
            subject, body, JSON, round(now, 6), intent=self._schedule.intent, by_content=False
        )
        id = fingerprint("tick", agent, self._schedule.name, f"{tick:.0f}")
        envelope.id = envelope.session = envelope.dedup_key = id
        envelope.source = "schedule"
        rule = self._services.broker.streams.rules.default
        subscription = Subscription(agent, rule.name, rule.retention)
        return InboundMessage(
            subscription, subject, envelope, headers.render(envelope), body, int(now * 1e9), False
        )
