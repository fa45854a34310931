"""A slot that also counts against its tenant's `concurrency`, across replicas."""

import asyncio
from contextlib import AbstractContextManager
from functools import partial

from fiamme.agents.attempt.services import Slot
from fiamme.bus.background import unawaited
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.store import ordering
from fiamme.bus.store.work import Claim

LONGEST_POLL = 0.25


class TenantSlot:
    """The ledger counts claimed messages, so a crash leaks no slot."""

    def __init__(self, slot: Slot, claim: Claim, slots: int, ledger: Ledger) -> None:
        self._slot, self._claim, self._slots, self._ledger = slot, claim, slots, ledger
        self._yielded = False

    @property
    def crowded(self) -> bool:
        return self._slot.crowded

    def throttled(self) -> AbstractContextManager[None]:
        return self._slot.throttled()

    def release(self) -> None:
        self._slot.release()

    def suspend(self) -> None:
        self._yielded = True
        unawaited(self._ledger.write(partial(ordering.yield_slot, claim=self._claim)))
        self._slot.suspend()

    async def acquire(self) -> bool:
        pause, regain = 0.005, partial(ordering.regain_slot, claim=self._claim, slots=self._slots)
        while self._yielded and (answer := await self._ledger.write(regain)) != "go":
            if answer == "lost":
                return False
            await asyncio.sleep(pause := min(pause * 2, LONGEST_POLL))
        self._yielded = False
        return await self._slot.acquire()

    def close(self) -> None:
        self._slot.close()
