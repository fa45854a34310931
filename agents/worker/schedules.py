"""`@agent.every`: a tick becomes a message in the transaction that records it."""

import asyncio
import logging
from collections.abc import Callable
from datetime import datetime

import msgspec
from msgspec.structs import replace

from fiamme.agents.attempt.services import Services
from fiamme.agents.handler import Schedule, Tick
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.reports.schedules import Definition
from fiamme.bus.store import claims, clock, schedules, work
from fiamme.bus.store.claims import InboundMessage, Subscription
from fiamme.bus.store.stalls import Stall
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.calendar.periods import time_zone
from fiamme.protocols.calendar.ticks import Cron
from fiamme.protocols.codec.content import JSON
from fiamme.protocols.settings.rules import Rule
from fiamme.protocols.wire import headers, identity
from fiamme.protocols.wire.fingerprints import fingerprint

from .queue import HandlerQueue

log = logging.getLogger("fiamme")

MOST_AT_ONCE = 200
LONGEST_SLEEP = 30.0  # the clock can jump, and a machine can be suspended
JUMPED_SLEEP = 0.5


class Ticker:
    def __init__(self, services: Services, queue: HandlerQueue, schedule: Schedule) -> None:
        self.agent, self.handler = queue.agent.spec.name, queue.handler
        self.cron = Cron(schedule.cron, schedule.timezone or services.settings.timezone)
        self._services, self._schedule = services, schedule
        self._awake_since: float | None = None
        self.definition = Definition(
            name=schedule.name,
            pattern=self.handler.pattern,
            function=getattr(self.handler.function, "__name__", schedule.cron),
            cron=schedule.cron,
            timezone=self.cron.timezone,
            intent=schedule.intent,
        )

    async def run(self, accepting: Callable[[], bool]) -> None:
        while accepting():
            await asyncio.sleep(min(await self.tick(), LONGEST_SLEEP))

    async def tick(self) -> float:
        """Start what is due. Returns the time until the next tick."""
        return await self._services.ledger.write(self._tick)

    async def fire(self, tick: float) -> None:
        """Start the run for one tick, whether or not it is due. `within` counts from now."""
        await self._services.ledger.write(lambda tx: self._start(tx, [tick], since=tx.now))

    def _tick(self, tx: Transaction) -> float:
        if clock.read(tx).jumped:
            return JUMPED_SLEEP
        self._awake_since = min(self._awake_since or tx.now, tx.now)
        agent, schedule = self.agent, self._schedule
        last = schedules.last_tick(tx, agent, schedule.name)
        if last and schedules.history_starts(tx) <= tx.now < last - clock.SETTLE_SECONDS:
            last = None  # the clock was ahead, and the inbox still knows the ticks that have run
            schedules.stop_awaiting_tick(tx, agent, self.handler.pattern)
        due = [] if last is None else self._due(last, tx.now)
        if last is None or due:
            last = due[-1] if due else tx.now
            schedules.record_tick(tx, agent, schedule.name, last)
        if schedule.missed == "skip":
            due = [tick for tick in due if tick >= self._awake_since]
        if due:
            self._start(tx, due)
        upcoming = self.cron.after(last)
        if schedule.within:
            schedules.await_tick(tx, self._overdue(upcoming, tx.now), schedule.within, upcoming)
        return max(0.0, upcoming - tx.now)

    def _start(self, tx: Transaction, ticks: list[float], since: float | None = None) -> None:
        agent, pattern, within = self.agent, self.handler.pattern, self._schedule.within
        skip = self._schedule.overlap == "skip" and schedules.is_full(
            tx, agent, pattern, self.handler.concurrency
        )
        if skip:  # a tick that is fired again must not skip its own run
            ticks = [t for t in ticks if not schedules.unfinished_run(tx, agent, self._id(t))]
        claims.receive(tx, [[self._message(tick, tx.now) for tick in ticks]])
        for tick in ticks if skip or within else ():
            run = schedules.unfinished_run(tx, agent, self._id(tick))
            if run and skip:
                work.skip(tx, run, "an earlier run is unfinished", whole_session=False)
            elif run and within:
                stall = replace(self._overdue(tick, tx.now), handling=run.seq)
                schedules.await_run(tx, stall, within, since or tick)
        if within:
            schedules.stop_awaiting_tick(tx, agent, pattern)

    def _overdue(self, tick: float, now: float) -> Stall:
        message = self._message(tick, now)
        reason = (
            f'the tick of "{self._schedule.cron}" at {self.cron.local(tick).isoformat()} was not '
            f"done within {format_duration(self._schedule.within or 0)}"
        )
        return Stall(
            cause="overdue",
            agent=self.agent,
            item=message.envelope.id,
            topic=message.handler,
            reason=reason,
            session=message.envelope.session,
            subject=message.handler,
            headers=message.headers,
        )

    def _id(self, tick: float) -> str:
        return _tick_id(self.agent, self._schedule.name, tick)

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
        rule = self._services.broker.streams.rules.default
        return tick_message(self.agent, self.definition, rule, tick, now)


def tick_message(
    agent: str, schedule: Definition, rule: Rule, tick: float, now: float
) -> InboundMessage:
    subject, moment = schedule.pattern, datetime.fromtimestamp(tick, time_zone(schedule.timezone))
    body = msgspec.json.encode(Tick(moment, schedule.timezone))
    envelope = identity.task(
        subject, body, JSON, round(now, 6), intent=schedule.intent, by_content=False
    )
    envelope.id = envelope.session = envelope.dedup_key = _tick_id(agent, schedule.name, tick)
    envelope.source = "schedule"
    subscription = Subscription(agent, rule.name, rule.retention)
    return InboundMessage(
        subscription, subject, envelope, headers.render(envelope), body, int(now * 1e9), False
    )


def _tick_id(agent: str, name: str, tick: float) -> str:
    return fingerprint("tick", agent, name, f"{tick:.0f}")
