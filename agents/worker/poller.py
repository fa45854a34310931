"""Taking what waits in the ledger: retries, delays, resumed messages, a dead worker's claims."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from fiamme.agents.attempt.services import Services
from fiamme.bus.broker.consumer import PULL_BYTES
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.relay.outbox import Outbox
from fiamme.bus.store import claims, ordering, outlook, pauses, schedules
from fiamme.bus.store.ordering import Order
from fiamme.bus.store.work import Claim

from .queue import HandlerQueue
from .scheduler import Scheduler

POLL_SECONDS = 0.25
"""How soon another process's write is noticed. This process's writes wake the poller at once."""


class Poller:
    def __init__(self, services: Services, scheduler: Scheduler, outbox: Outbox) -> None:
        self._services, self._scheduler, self._outbox = services, scheduler, outbox
        self._woken = asyncio.Event()
        self.wake = self._woken.set
        self._paused: dict[str, float] = {}

    async def run(self) -> None:
        while True:
            self._woken.clear()
            pause = POLL_SECONDS
            with contextlib.suppress(Unavailable):  # the heartbeat logs the outage
                pause = await self.poll()
            timer = asyncio.get_running_loop().call_later(pause, self.wake)
            try:
                await self._woken.wait()
            finally:
                timer.cancel()

    async def poll(self) -> float:
        """Returns how long to wait before the next poll."""
        ledger, lease, queues = self._services.ledger, self._services.lease, self._scheduler.queues
        connection = self._services.broker.connection
        due = await ledger.read(partial(outlook.due, handlers=self._scheduler.handlers))
        writes = []
        if due.paused != self._paused:
            self._paused = due.paused
            self._scheduler.set_paused(due.paused)
            newest = max(due.paused.values(), default=0.0)
            writes.append(ledger.write(partial(pauses.acknowledge, since=newest)))
            self.wake()
        if lease.departed(due.workers, due.now):
            writes.append(ledger.write(lease.take_over))
            for queue in queues.values():
                queue.fall_behind()
        if not connection.up.is_set():
            # Other replicas may still reach the broker. A lone one keeps its rows, and their order.
            if len(due.workers) > 1 and time.monotonic() - connection.lost_at > lease.seconds:
                self._outbox.hand_over()
        elif due.outbox <= due.now and not self._outbox.full:
            writes.append(self._outbox.take_due())
            self.wake()
        ready = {name for name, at in due.work.items() if at <= due.now}
        for name, queue in queues.items():
            self._scheduler.set_backlog(queue, name in ready)
        await asyncio.gather(*writes, *(self._take(queues[name]) for name in ready))
        later = [at - due.now for at in (*due.work.values(), due.outbox) if at > due.now]
        return min([POLL_SECONDS, *later])

    async def _take(self, queue: HandlerQueue) -> None:
        (agent, pattern), count = queue.name, self._scheduler.credit(queue)
        if count <= 0:
            return
        take: Callable[[Transaction], list[Claim]]
        take = partial(claims.take_due, agent=agent, handler=pattern, count=count, size=PULL_BYTES)
        if queue.ordered:
            order = self._order(queue)
            take = partial(ordering.take_due, **take.keywords, order=order)
        if limit := self._scheduler.handlers[queue.name]:
            take = partial(
                schedules.take_due, agent=agent, handler=pattern, count=count, limit=limit
            )
        queue.expect(count)
        try:
            taken = await self._services.ledger.write(take)
        finally:
            queue.expect(-count)
        queue.count_retries(taken)
        # A deploy may have added a handler that fits a message's subject better.
        by_pattern: dict[str, list[Claim]] = defaultdict(list, {pattern: []})
        for claim in taken:
            handler = queue.agent.spec.handler_for(claim.envelope.subject) or queue.handler
            by_pattern[pattern if limit else handler.pattern].append(claim)
        for pattern, group in by_pattern.items():
            self._scheduler.add(self._scheduler.queues[agent, pattern], group)
        if taken:
            queue.last_tenant = taken[-1].envelope.tenant or ""
        # What is due may be waiting for its tenant's slots. A slot that frees wakes the poller.
        if taken or not self._services.settings.has_tenant_slots:
            self.wake()

    def _order(self, queue: HandlerQueue) -> Order:
        settings, handler = self._services.settings, queue.handler

        def slots_of(tenant: str) -> int | None:
            return settings.tenant_limits(tenant).concurrency

        limited = slots_of if settings.has_tenant_slots else None
        return Order(handler.fair, queue.last_tenant, handler.debounce, limited)
