"""One handler's queue and slots in this process, and how much more it should take on."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from fiamme.agents.attempt.attempt import Handling
from fiamme.agents.handler import Handler
from fiamme.bus.store.work import Claim

from .execute import deliver
from .runtime import Member, Runtime

# Claiming ahead makes commits large. Claiming no more than a moment's work leaves the backlog of
# slow handlers to other replicas.
AHEAD_SECONDS = 0.2
MOST_AHEAD = 768
MOST_AT_ONCE = 256
MOST_BYTES = 16 * 2**20
STALE_QUEUE_SECONDS = 2.0


class Lane:
    def __init__(self, runtime: Runtime, member: Member, handler: Handler) -> None:
        self.runtime, self.member, self.handler = runtime, member, handler
        self.queue: deque[tuple[Claim, float]] = deque()
        self.running = 0
        self.aside = 0
        """Handlers that wait for others, and hold no slot."""
        self.incoming = 0
        """Messages on their way to the queue."""
        self.size = 0
        self.backlog = False
        """Messages are due in the ledger. They go before those in the broker."""
        self.on_room: Callable[[], None] = lambda: None
        self._pace = 3600.0
        self._returning: deque[tuple[Handling, asyncio.Future[None]]] = deque()
        self._without_alarm: list[Handling] = []
        self._refilling = False

    def room(self) -> int:
        runtime = self.runtime
        if not runtime.accepting or runtime.outbox.full or self.size >= MOST_BYTES:
            return 0
        slots = self.handler.concurrency
        limit = slots + min(MOST_AHEAD, int(slots * AHEAD_SECONDS / self._pace))
        free = limit - self.running - len(self.queue) - self.incoming
        if free < min(limit // 4, MOST_AT_ONCE) and (self.queue or self.incoming):
            return 0  # wait until it is worth a round trip
        return min(free, MOST_AT_ONCE)

    def admit(self, claim: Claim) -> None:
        self.queue.append((claim, time.monotonic()))
        self.size += len(claim.body)

    def advance(self) -> None:
        """Fill the free slots, and ask for more if there is room."""
        runtime, slots = self.runtime, self.handler.concurrency
        while self._returning and self.running < slots:
            handling, turn = self._returning.popleft()
            if not turn.done():
                self._step_back(handling)
                turn.set_result(None)
        while self.queue and self.running < slots and runtime.accepting and not runtime.paused:
            self._start(self.queue.popleft()[0])
        if not self._refilling:
            self._refilling = True
            asyncio.get_running_loop().call_soon(self._refill)

    def evict(self, older_than: float = STALE_QUEUE_SECONDS) -> list[Claim]:
        """Empty a queue that has stopped moving: the handler has turned slow."""
        if not self.queue or time.monotonic() - self.queue[0][1] < older_than:
            return []
        claims = [claim for claim, _ in self.queue]
        self.queue.clear()
        self.size -= sum(len(claim.body) for claim in claims)
        self._pace, self.backlog = max(self._pace, older_than), True
        return claims

    def free_slot(self, handling: Handling) -> None:
        if handling.has_slot:
            handling.has_slot = False
            self.running -= 1
            took = max(time.time() - handling.started, 1e-6)
            self._pace = took if self._pace > 3599 else self._pace + (took - self._pace) / 8
            self.advance()

    def set_alarm_soon(self, handling: Handling) -> None:
        """A handler that returns without waiting never pays for a timer."""
        if not self._without_alarm:
            asyncio.get_running_loop().call_soon(self._set_alarms)
        self._without_alarm.append(handling)

    def _set_alarms(self) -> None:
        for handling in self._without_alarm:
            handling.set_alarm()
        self._without_alarm.clear()

    def step_aside(self, handling: Handling) -> None:
        if handling.trial:
            handling.trial.adjourn()
        if not handling.is_aside:
            handling.is_aside = True
            self.aside += 1
            self.size -= len(handling.claim.body)
            self.free_slot(handling)

    async def step_back(self, handling: Handling) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._returning.append((handling, turn))
        self.advance()
        await turn

    def _step_back(self, handling: Handling) -> None:
        if handling.is_aside and handling in self.runtime.handlings:
            handling.is_aside, handling.has_slot = False, True
            self.aside -= 1
            self.running += 1
            self.size += len(handling.claim.body)

    def _start(self, claim: Claim) -> None:
        runtime, handling = self.runtime, Handling(self, claim)
        self.running += 1
        runtime.handlings.add(handling)
        if claim.envelope.chain.hop:
            runtime.standings.running.add(claim.envelope.session, 1)
        handling.task = asyncio.get_running_loop().create_task(
            self._run(handling), context=runtime.context.copy()
        )
        if runtime.allowance is not None:
            runtime.allowance -= 1
            if not runtime.allowance:
                runtime.accepting = False
                runtime.finished.set()

    async def _run(self, handling: Handling) -> None:
        runtime, claim = self.runtime, handling.claim
        try:
            await deliver(handling)
        except Exception as error:
            runtime.fail(error)
        finally:
            runtime.handlings.discard(handling)
            if claim.envelope.chain.hop:
                runtime.standings.running.add(claim.envelope.session, -1)
            if handling.trial:
                handling.trial.make_way()
            if handling.is_aside:
                self.aside -= 1
            else:
                self.size -= len(claim.body)
            self.free_slot(handling)
            self.advance()
            handling.release()

    def _refill(self) -> None:
        self._refilling = False
        if self.backlog:
            if self.room() > 0:
                self.runtime.look_in_ledger.set()
        else:
            self.on_room()
