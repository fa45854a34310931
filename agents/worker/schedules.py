"""`@agent.every`: a tick becomes a message in the transaction that records it."""

import asyncio
import logging

import msgspec

from fiamme.agents.handler import Schedule, Tick
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import claims
from fiamme.bus.store.claims import Arrival, Source
from fiamme.protocols.calendar.ticks import Cron
from fiamme.protocols.codec.content import JSON
from fiamme.protocols.wire import headers, identity
from fiamme.protocols.wire.fingerprints import fingerprint

from .queue import Lane

log = logging.getLogger("fiamme")

MOST_AT_ONCE = 200
LONGEST_SLEEP = 30.0  # the clock can jump, and a machine can be suspended


class Ticker:
    def __init__(self, lane: Lane, schedule: Schedule) -> None:
        self._lane, self._schedule, self._runtime = lane, schedule, lane.runtime
        self._cron = Cron(schedule.cron, schedule.timezone or self._runtime.settings.timezone)
        self._where = {"agent": lane.member.agent.name, "name": schedule.name}
        self._awake_since: float | None = None

    async def run(self) -> None:
        while self._runtime.accepting:
            await asyncio.sleep(min(await self.tick(), LONGEST_SLEEP))

    async def tick(self) -> float:
        """Start what is due. Returns the time until the next tick."""
        return await self._runtime.ledger.write(self._tick)

    def _tick(self, tx: Transaction) -> float:
        self._awake_since = self._awake_since or tx.now
        last = tx.value("last_tick", **self._where)
        due = [] if last is None else self._due(last, tx.now)
        if last is None or due:
            last = due[-1] if due else tx.now
            tx.run("record_tick", **self._where, tick=last)
        if self._schedule.missed == "skip":
            due = [tick for tick in due if tick >= self._awake_since]
        if due:
            claims.claim(tx, [[self._arrival(tick, tx.now) for tick in due]])
        return max(0.0, self._cron.after(last) - tx.now)

    def _due(self, last: float, now: float) -> list[float]:
        if self._schedule.missed == "all":
            ticks = [last]
            while len(ticks) <= MOST_AT_ONCE and (tick := self._cron.after(ticks[-1])) <= now:
                ticks.append(tick)
            return ticks[1:]
        latest = self._cron.latest(last, now)
        if latest is not None and (first := self._cron.after(last)) < latest:
            log.warning(
                '%s missed ticks of "%s" from %s on (missed="%s")',
                self._where["agent"],
                self._schedule.cron,
                self._cron.local(first).isoformat(),
                self._schedule.missed,
            )
        return [] if latest is None else [latest]

    def _arrival(self, tick: float, now: float) -> Arrival:
        agent, subject = self._where["agent"], self._lane.handler.pattern
        moment = self._cron.local(tick)
        body = msgspec.json.encode(Tick(moment, self._cron.timezone))
        envelope = identity.task(
            subject, body, JSON, round(now, 6), intent=self._schedule.intent, by_content=False
        )
        id = fingerprint("tick", agent, self._schedule.name, f"{tick:.0f}")
        envelope.id = envelope.session = envelope.dedup_key = id
        envelope.source = "schedule"
        rule = self._runtime.broker.streams.rules.default
        source = Source(agent, rule.name, rule.retention)
        return Arrival(
            source, subject, envelope, headers.render(envelope), body, int(now * 1e9), False
        )
