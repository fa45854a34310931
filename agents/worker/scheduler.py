"""The one place that decides what this worker claims and starts next."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.interruptions import ShuttingDown
from fiamme.agents.attempt.services import Services, Slot
from fiamme.bus.background import unawaited
from fiamme.bus.relay.outbox import Outbox
from fiamme.bus.store import work
from fiamme.bus.store.work import Claim
from fiamme.protocols.errors import FiammeError

from .execute import abandon, execute
from .quarantine import Quarantine
from .queue import HandlerQueue
from .tenant_slot import TenantSlot

log = logging.getLogger("fiamme")

CANCEL_SECONDS = 2.0


class Scheduler:
    def __init__(
        self,
        services: Services,
        outbox: Outbox,
        queues: Iterable[HandlerQueue],
        max_messages: int | None,
    ) -> None:
        self.queues = {queue.name: queue for queue in queues}
        self.handlers = self._unpaused_handlers()
        self.attempts: set[Attempt] = set()
        self.abandoned: set[Attempt] = set()
        """Handlers that go on past their timeout. They have no slot and no claim."""
        self.accepting = True
        self.failure: BaseException | None = None
        self.finished = asyncio.Event()
        """The worker has started `max_messages`, or cannot go on."""
        self.on_credit: Callable[[HandlerQueue], None] = lambda queue: None
        """Asked for more messages whenever a queue may have credit."""
        self._services, self._outbox, self._starts_left = services, outbox, max_messages
        self._quarantine = Quarantine(services.ledger, self.advance_all)
        self._context = contextvars.Context()
        self._refilling: set[HandlerQueue] = set()
        for queue in self.queues.values():
            queue.on_change = partial(self.advance, queue)

    def start(self) -> None:
        """Handlers inherit the caller's context variables, such as those that a lifespan set."""
        self._context = contextvars.copy_context()

    def credit(self, queue: HandlerQueue) -> int:
        return queue.credit() if self.accepting and not self._outbox.full else 0

    def broker_credit(self, queue: HandlerQueue) -> int:
        if queue.ordered:
            return queue.ingest_credit() if self.accepting else 0
        credit = self.credit(queue)
        return min(credit, queue.broker_turns) if queue.backlog else credit

    def add(self, queue: HandlerQueue, claims: list[Claim]) -> None:
        for claim in claims:
            queue.add(claim)
        self.advance(queue)

    def set_backlog(self, queue: HandlerQueue, backlog: bool) -> None:
        """Once the ledger has nothing more that is due, the queue pulls from the broker again."""
        had, queue.backlog = queue.backlog, backlog
        if had and not backlog:
            self.advance(queue)

    def set_paused(self, agents: Collection[str]) -> None:
        for (agent, _), queue in self.queues.items():
            if queue.paused and agent not in agents:
                queue.fall_behind()
            queue.paused = agent in agents
            if queue.paused:
                self._give_back(queue.evict(0.0))
        self.handlers = self._unpaused_handlers()
        self.advance_all()

    def _unpaused_handlers(self) -> dict[tuple[str, str], int | None]:
        return {
            name: queue.handler.concurrency if queue.handler.schedule else None
            for name, queue in self.queues.items()
            if not queue.paused
        }

    def advance(self, queue: HandlerQueue) -> None:
        """Fill the queue's free slots, and ask for more messages."""
        queue.resume_waiting()
        while self.accepting and not self._quarantine.exclusive and (entry := queue.next()):
            self._start(queue, *entry)
        if queue not in self._refilling:
            self._refilling.add(queue)
            asyncio.get_running_loop().call_soon(self._refill, queue)

    def advance_all(self) -> None:
        for queue in self.queues.values():
            self.advance(queue)

    def give_back(self, older_than: float = 0.0) -> None:
        """Return claimed messages that have not started, so that any worker can take them."""
        self._give_back([claim for q in self.queues.values() for claim in q.evict(older_than)])

    def _give_back(self, claims: list[Claim]) -> None:
        if claims:
            unawaited(self._services.ledger.write(partial(work.give_back, claims=claims)))

    async def abandon(self, attempt: Attempt) -> None:
        self.abandoned.add(attempt)
        await abandon(attempt)
        self.attempts.discard(attempt)
        attempt.slot.close()

    def stop_accepting(self) -> None:
        self.accepting = False

    def fail(self, error: BaseException) -> None:
        if self.failure is None:
            self.failure, self.accepting = error, False
            log.critical("the worker has to stop: %s", error)
            self.finished.set()

    @property
    def only_waiting(self) -> bool:
        """Every attempt waits for other work, if there is any attempt."""
        return all(attempt.waiting for attempt in self.attempts)

    async def let_finish(self, seconds: float) -> None:
        # A handler that waits for a sub-task may wait for this worker, which starts no more.
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.only_waiting:
            await asyncio.wait([attempt.task for attempt in self.attempts], timeout=0.05)

    async def cancel_attempts(self) -> None:
        await asyncio.sleep(0)  # a task that is cancelled before it has begun cannot clean up
        for attempt in self.attempts | self.abandoned:
            attempt.cancel(ShuttingDown())
        if self.attempts:
            await asyncio.wait([attempt.task for attempt in self.attempts], timeout=CANCEL_SECONDS)

    def _refill(self, queue: HandlerQueue) -> None:
        self._refilling.discard(queue)
        self.on_credit(queue)

    def _start(self, queue: HandlerQueue, claim: Claim, slot: Slot) -> None:
        tenant = claim.envelope.tenant
        if tenant and (slots := self._services.settings.tenant_limits(tenant).concurrency):
            slot = TenantSlot(slot, claim, slots, self._services.ledger)
        slot = self._quarantine.wrap(slot, claim)
        attempt = Attempt(claim, queue.handler, queue.agent, self._services, slot)
        self.attempts.add(attempt)
        if claim.envelope.chain.hop:
            self._services.sessions.running.add(claim.envelope.session, 1)
        attempt.task = asyncio.get_running_loop().create_task(
            self._run(attempt), context=self._context.copy()
        )
        if self._starts_left is not None:
            self._starts_left -= 1
            if not self._starts_left:
                self.accepting = False
                self.finished.set()

    async def _run(self, attempt: Attempt) -> None:
        try:
            await execute(attempt)
        except Exception as error:
            # During a shutdown the ledger may refuse the outcome. The claim then passes on.
            if self.accepting or not isinstance(error, FiammeError):
                self.fail(error)
        finally:
            self.attempts.discard(attempt)
            self.abandoned.discard(attempt)
            if attempt.claim.envelope.chain.hop:
                self._services.sessions.running.add(attempt.claim.envelope.session, -1)
            attempt.close()
