"""Looking at everything that waits, to end the wait or to report it."""

import asyncio
import contextlib

from fiamme.agents.attempt.services import Services
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.store import stalls

CHECK_SECONDS = 1.0


class Watchdog:
    def __init__(self, services: Services) -> None:
        self._ledger = services.ledger

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            with contextlib.suppress(Unavailable):  # the heartbeat logs the outage
                while await self._ledger.read(stalls.need_review):
                    await self._ledger.write(stalls.review)
