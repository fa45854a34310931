"""One handler's claimed messages and slots in this process, and how many more it should claim."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from fiamme.agents.attempt.services import RunningAgent
from fiamme.agents.handler import Handler
from fiamme.bus.store.work import Claim

# Prefetching makes commits large. It is limited to a moment's work, so that slow handlers leave
# their backlog to other replicas.
PREFETCH_SECONDS = 0.2
MOST_PREFETCHED = 768
MOST_AT_ONCE = 256
MOST_BYTES = 16 * 2**20
MOST_SUSPENDED_BYTES = 24 * 2**20
MOST_SUSPENDED = 10_000
"""Attempts of one handler that wait in memory. Any more wait in the ledger."""
MOST_THROTTLED = 1500
"""With this many attempts waiting for a limit or a budget, no new message starts."""
MOST_THROTTLED_STEPS = 8000
_UNMEASURED = 3600.0


class HandlerQueue:
    def __init__(self, agent: RunningAgent, handler: Handler, *, tenant_slots: bool) -> None:
        self.agent, self.handler = agent, handler
        wants_order = handler.fair or handler.priority or handler.debounce or tenant_slots
        self.ordered = bool(wants_order) and not handler.schedule
        """Every message goes to the ledger, which decides the order. Nothing is prefetched."""
        self.last_tenant: str | None = None
        self.paused = False
        self.behind = asyncio.Event()
        """Set while the broker may hold the rest of a burst. No debounced batch starts then."""
        self.fall_behind()
        self.name = agent.spec.name, handler.pattern
        self.backlog = False
        """Messages are due in the ledger. They go before those in the broker."""
        self.broker_turns = 0
        """How many may come from the broker despite the backlog: one for each retry taken."""
        self.on_change: Callable[[], None] = lambda: None
        self._claims: deque[tuple[Claim, float]] = deque()
        self._resuming: deque[tuple[QueueSlot, asyncio.Future[None]]] = deque()
        self._running = self._suspended = self._incoming = self._bytes = 0
        self._suspended_bytes = self._throttled = self._throttled_bytes = self._ingesting = 0
        self._throttled_steps = 0
        self._seconds_each = _UNMEASURED

    @property
    def is_empty(self) -> bool:
        return not (self._claims or self._incoming or self._ingesting)

    @property
    def is_full(self) -> bool:
        return self._bytes >= MOST_BYTES

    def fall_behind(self) -> None:
        """At a start, an unpause or a replica's death."""
        if self.handler.debounce:
            self.behind.set()

    def credit(self) -> int:
        """How many more messages to claim now."""
        if self._bytes >= MOST_BYTES or self.paused or self.behind.is_set():
            return 0
        slots, taken = self.handler.concurrency, self._running + len(self._claims) + self._incoming
        if (most := min(self._room_to_wait() - taken, MOST_AT_ONCE)) <= 0:
            return 0
        if self.ordered:
            return min(slots - taken, most)
        limit = slots + min(MOST_PREFETCHED, int(slots * PREFETCH_SECONDS / self._seconds_each))
        free = limit - taken
        if free < min(limit // 4, MOST_AT_ONCE) and not self.is_empty:
            return 0  # wait until it is worth a round trip
        return min(free, most)

    def _room_to_wait(self) -> int:
        """How many more attempts may wait under a limit, if they are like those that do.

        Passing the cap would keep an urgent message out until the excess had drained.
        """
        if not (count := self._throttled):
            return sys.maxsize
        by_size = MOST_SUSPENDED_BYTES * count // (self._throttled_bytes + 1)
        by_steps = MOST_THROTTLED_STEPS * count // self._throttled_steps
        return min(MOST_THROTTLED, by_size + 1, max(by_steps, self.handler.concurrency)) - count

    def expect(self, count: int, size: int = 0) -> None:
        """Count messages that are being claimed. Negative numbers undo it."""
        self._incoming += count
        self._bytes += size

    def ingest_credit(self) -> int:
        """How many more messages an ordered queue moves from the broker to the ledger now."""
        wanted = not self.paused and self._bytes < MOST_BYTES and self._ingesting < MOST_AT_ONCE
        return MOST_AT_ONCE if wanted else 0

    def expect_from_broker(self, count: int, size: int) -> None:
        if self.ordered:
            self._ingesting += count
        self.expect(0 if self.ordered else count, size)

    def count_retries(self, claims: list[Claim]) -> None:
        """Retries can stay due for ever, so they take turns with new messages."""
        retries = sum([bool(claim.retries or claim.failures) for claim in claims])
        self.broker_turns = min(self.broker_turns + retries, MOST_AT_ONCE)

    def take_broker_turn(self) -> bool:
        """Whether a message from the broker may be claimed at once."""
        if self.ordered or self.paused:
            return False
        if self.backlog:
            if not self.broker_turns:
                return False
            self.broker_turns -= 1
        return True

    def add(self, claim: Claim) -> None:
        self._claims.append((claim, time.monotonic()))
        self._bytes += len(claim.body)

    def resume_waiting(self) -> None:
        """Give free slots to suspended attempts. They go before new messages."""
        while self._resuming and self._running < self.handler.concurrency:
            slot, granted = self._resuming.popleft()
            if not granted.done():
                slot.granted()
                granted.set_result(None)

    def next(self) -> "tuple[Claim, QueueSlot] | None":
        """The oldest claim, if a slot is free for it."""
        if not self._claims or self._running >= self.handler.concurrency or self.paused:
            return None
        claim = self._claims.popleft()[0]
        self._running += 1
        return claim, QueueSlot(self, len(claim.body))

    def evict(self, older_than: float) -> list[Claim]:
        """Empty a queue that has stopped moving because the handler has become slow."""
        if not self._claims or time.monotonic() - self._claims[0][1] < older_than:
            return []
        claims = [claim for claim, _ in self._claims]
        self._claims.clear()
        self._bytes -= sum(len(claim.body) for claim in claims)
        self._seconds_each, self.backlog = max(self._seconds_each, older_than), True
        return claims


class QueueSlot:
    """Keeps its queue's counts. The body of a suspended attempt does not count as queued bytes."""

    __slots__ = ("_queue", "_size", "_started", "_state", "_throttles")
    _state: Literal["running", "released", "suspended", "closed"]

    def __init__(self, queue: HandlerQueue, size: int) -> None:
        self._queue, self._size, self._throttles = queue, size, 0
        self._started, self._state = time.monotonic(), "running"

    @property
    def crowded(self) -> bool:
        queue = self._queue
        others = queue._suspended_bytes - self._size
        return queue._suspended > MOST_SUSPENDED or others > MOST_SUSPENDED_BYTES

    @contextmanager
    def throttled(self) -> Iterator[None]:
        self._count_throttle(1)
        try:
            yield
        finally:
            self._count_throttle(-1)

    def _count_throttle(self, change: int) -> None:
        """An attempt counts once, however many of its steps wait."""
        before, self._throttles = self._throttles, self._throttles + change
        self._queue._throttled_steps += change
        if not (before and self._throttles):
            self._queue._throttled += change
            self._queue._throttled_bytes += change * self._size

    def release(self) -> None:
        if self._state == "running":
            queue, self._state = self._queue, "released"
            queue._running -= 1
            took, before = max(time.monotonic() - self._started, 1e-6), queue._seconds_each
            queue._seconds_each = took if before >= _UNMEASURED else before + (took - before) / 8
            queue.on_change()

    def suspend(self) -> None:
        if self._state == "running":
            self._queue._suspended += 1
            self._queue._suspended_bytes += self._size
            self._queue._bytes -= self._size
            self.release()
            self._state = "suspended"

    async def acquire(self) -> bool:
        if self._state == "suspended":
            granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._queue._resuming.append((self, granted))
            self._queue.on_change()
            await granted
        return True

    def granted(self) -> None:
        if self._state == "suspended":
            queue, self._state = self._queue, "running"
            queue._suspended -= 1
            queue._suspended_bytes -= self._size
            queue._running += 1
            queue._bytes += self._size

    def close(self) -> None:
        queue, state = self._queue, self._state
        if state == "suspended":
            queue._suspended -= 1
            queue._suspended_bytes -= self._size
        elif state != "closed":
            queue._bytes -= self._size
            if state == "running":
                self.release()
        self._state = "closed"
        if queue._bytes + self._size >= MOST_BYTES or state == "suspended":
            queue.on_change()
