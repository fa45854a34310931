"""Taking what waits in the ledger: retries, delays, resumed messages, a dead worker's claims."""

import asyncio
import contextlib
import logging
import time
from functools import partial
from typing import NamedTuple

from fiamme.bus.broker.consumer import PULL_BYTES
from fiamme.bus.ledger.database import Row, Unavailable
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.relay.outbox import take_due
from fiamme.bus.store import claims

from .queue import Lane
from .runtime import Runtime

log = logging.getLogger("fiamme")

POLL_SECONDS = 0.25
"""How soon another process's write is noticed. This process's own wake the sweeper at once."""


class _Look(NamedTuple):
    now: float
    work: list[Row]
    outbox: float | None
    staged: int | None
    workers: list[Row]


class Sweeper:
    def __init__(self, runtime: Runtime, lanes: dict[tuple[str, str], Lane]) -> None:
        self._runtime, self._lanes = runtime, lanes
        self._names = list(lanes)
        self._warned: set[tuple[str, str]] = set()

    async def run(self) -> None:
        wake = self._runtime.look_in_ledger
        while True:
            wake.clear()
            pause = POLL_SECONDS
            with contextlib.suppress(Unavailable):  # the heartbeat meets it too, and says so
                pause = await self.sweep()
            timer = asyncio.get_running_loop().call_later(pause, wake.set)
            try:
                await wake.wait()
            finally:
                timer.cancel()

    async def sweep(self) -> float:
        """Returns how long to wait before the next."""
        runtime = self._runtime
        look = await runtime.ledger.read(self._look)
        writes = []
        if runtime.lease.departed(look.workers, look.now):
            writes.append(runtime.ledger.write(runtime.lease.take_over))
        unsent = look.staged or (look.outbox is not None and look.outbox <= look.now)
        if not runtime.broker.connection.up.is_set():
            self._leave_sending_to_others(look)
        elif unsent and not runtime.outbox.full:
            writes.append(runtime.ledger.write(take_due))
            runtime.look_in_ledger.set()
        due = {(agent, handler) for agent, handler, at in look.work if at <= look.now}
        for name, lane in self._lanes.items():
            if lane.backlog and name not in due:
                lane.advance()
            lane.backlog = name in due
        await asyncio.gather(*writes, *(self._take(self._lanes[name]) for name in due))
        times = [at for *_, at in look.work] + [look.outbox or 0.0]
        return min([POLL_SECONDS, *(at - look.now for at in times if at > look.now)])

    def _leave_sending_to_others(self, look: _Look) -> None:
        """Other replicas may still reach the broker. A lone one keeps its rows, and their order."""
        runtime = self._runtime
        away = time.monotonic() - runtime.broker.connection.lost_at
        if len(look.workers) > 1 and away > runtime.lease.seconds:
            runtime.outbox.hand_over()

    def _look(self, tx: Transaction) -> _Look:
        [(outbox, staged)] = tx.run("next_outbox")
        work = tx.batch("next_work", self._names)
        return _Look(tx.now, work, outbox, staged, tx.run("running_workers"))

    async def _take(self, lane: Lane) -> None:
        agent, count = lane.member.agent, lane.room()
        if count <= 0:
            return
        take = partial(
            claims.take_due,
            agent=agent.name,
            handler=lane.handler.pattern,
            count=count,
            size=PULL_BYTES,
        )
        lane.incoming += count
        try:
            taken = await self._runtime.ledger.write(take)
        finally:
            lane.incoming -= count
        touched = {lane}
        for claim in taken:
            handler = agent._handler_for(claim.envelope.subject) or lane.handler
            touched.add(own := self._lanes[agent.name, handler.pattern])
            own.admit(claim)
        for each in touched:
            each.advance()
        self._runtime.look_in_ledger.set()

    def reroute(self, tx: Transaction) -> None:
        """Give what waits for a pattern that is gone to the handler that fits now."""
        for agent in {lane.member.agent for lane in self._lanes.values()}:
            for (pattern,) in tx.run("waiting_handlers", agent=agent.name):
                if (agent.name, pattern) in self._lanes:
                    continue
                where = {"agent": agent.name, "handler": pattern}
                for (subject,) in tx.run("waiting_subjects", **where):
                    if handler := agent._handler_for(subject):
                        tx.run("reroute_work", **where, subject=subject, new=handler.pattern)
                        tx.wake = True
                    elif (agent.name, pattern) not in self._warned:
                        self._warned.add((agent.name, pattern))
                        log.warning(
                            "messages on %s wait for %s, which has no handler for them here",
                            subject,
                            agent.name,
                        )
