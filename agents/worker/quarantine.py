"""Telling a message that kills its process from the messages that ran beside it.

After two crashes a message is quarantined. Quarantined messages start one at a time, and a further
crash counts only against those that had started. Each run is more isolated than the one before.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from fiamme.agents.attempt.services import Slot
from fiamme.bus.background import unawaited
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.store import work
from fiamme.bus.store.incidents import Problem
from fiamme.bus.store.work import QUARANTINE_AFTER_CRASHES, Claim

HOLD_AFTER_CRASHES = 5
HEAD_START_SECONDS = 1.0


def crashes_too_often(claim: Claim, pattern: str) -> Problem | None:
    if claim.crashes < HOLD_AFTER_CRASHES:
        return None
    reason = (
        f"its process died {claim.crashes} times while handling it, the last time with nothing "
        "else started; look for a crash, an exit or a lack of memory in the handler"
    )
    return Problem("failed", ("crashed", claim.agent, pattern), reason)


class Quarantine:
    def __init__(self, ledger: Ledger, on_change: Callable[[], None]) -> None:
        self._ledger, self._on_change = ledger, on_change
        self._lock = asyncio.Lock()
        self._running: Claim | None = None

    @property
    def exclusive(self) -> bool:
        """A message has its last run, during which no other message may start."""
        return self._running is not None and self._running.crashes == HOLD_AFTER_CRASHES - 1

    def wrap(self, slot: Slot, claim: Claim) -> Slot:
        return IsolatedRun(self, slot, claim) if claim.crashes >= QUARANTINE_AFTER_CRASHES else slot

    async def enter(self, claim: Claim) -> bool:
        """Wait for this message's turn. False if its claim is lost."""
        await self._lock.acquire()
        self._running = claim
        ours = await self.mark(claim, isolated=True)
        if claim.crashes == QUARANTINE_AFTER_CRASHES:
            asyncio.get_running_loop().call_later(HEAD_START_SECONDS, self.leave, claim)
        return ours

    def leave(self, claim: Claim) -> None:
        """Let the next quarantined message start."""
        if self._running is claim:
            self._running = None
            self._lock.release()
            self._on_change()

    def mark(self, claim: Claim, *, isolated: bool) -> asyncio.Future[bool]:
        return self._ledger.write(partial(work.set_isolated, claim=claim, isolated=isolated))


class IsolatedRun:
    """The slot of a quarantined message."""

    def __init__(self, quarantine: Quarantine, slot: Slot, claim: Claim) -> None:
        self._quarantine, self._slot, self._claim = quarantine, slot, claim

    @property
    def crowded(self) -> bool:
        return self._slot.crowded

    def throttled(self) -> AbstractContextManager[None]:
        return self._slot.throttled()

    def release(self) -> None:
        self._slot.release()

    def suspend(self) -> None:
        """A handler that only waits cannot kill the process, so a crash must not count."""
        self._quarantine.leave(self._claim)
        unawaited(self._quarantine.mark(self._claim, isolated=False))
        self._slot.suspend()

    async def acquire(self) -> bool:
        return await self._slot.acquire() and await self._quarantine.enter(self._claim)

    def close(self) -> None:
        self._quarantine.leave(self._claim)
        self._slot.close()
