"""Proving that a worker has nothing to do now."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial

from fiamme.bus.broker.consumer import PullConsumer
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.relay.outbox import Outbox
from fiamme.bus.store import outlook
from fiamme.bus.store.outlook import Pending
from fiamme.protocols.errors import BrokerError, LedgerError

from .scheduler import Scheduler

SOON_SECONDS = 60.0
LONGEST_PAUSE = 0.25


class Idleness:
    def __init__(
        self,
        scheduler: Scheduler,
        outbox: Outbox,
        ledger: Ledger,
        consumers: Callable[[], list[PullConsumer] | None],
    ) -> None:
        self._scheduler, self._outbox, self._ledger = scheduler, outbox, ledger
        self._consumers = consumers

    async def pending(self) -> Pending | None:
        """None while anything moves. An attempt that waits for other work does not move."""
        # A message passes between the broker and the ledger by being in both. So if the broker is
        # empty and unchanged before and after the ledger is read, no message was missed.
        if self._is_busy() or None in (before := await self._deliveries()):
            return None
        await self._ledger.write(lambda tx: None)  # follows whatever this process has queued
        handlers = self._scheduler.handlers
        pending = await self._ledger.read(partial(outlook.pending, handlers=handlers))
        still = pending.due_in > 0 and before == await self._deliveries() and not self._is_busy()
        if any(attempt.operations.any_running for attempt in self._scheduler.attempts):
            pending = pending._replace(claimed=True)
        return pending if still else None

    async def until_idle(self) -> None:
        """Until nothing is running, waiting, unsent or due within a minute."""
        pause, attempts, looked = 0.005, self._scheduler.attempts, time.monotonic()
        while True:
            # Most callers get their answer soon, so they are seldom worth a look.
            if not self._is_busy() and (not attempts or time.monotonic() > looked + LONGEST_PAUSE):
                with contextlib.suppress(BrokerError, LedgerError):
                    left = await self.pending()
                    idle = left and left.due_in > SOON_SECONDS and not left.claimed
                    if idle and not self._call_ends_soon():
                        return
                pause, looked = min(pause * 1.5, LONGEST_PAUSE), time.monotonic()
            await asyncio.sleep(min(pause, 0.02) if attempts or self._is_busy() else pause)

    def _call_ends_soon(self) -> bool:
        attempt = next(iter(self._scheduler.attempts), None)
        left = [wait.seconds_left() for wait in attempt.services.waits] if attempt else []
        return any(seconds is not None and seconds <= SOON_SECONDS for seconds in left)

    def _is_busy(self) -> bool:
        queued = not all(queue.is_empty for queue in self._scheduler.queues.values())
        return queued or self._outbox.busy or not self._scheduler.only_waiting

    async def _deliveries(self) -> list[int | None]:
        if (consumers := self._consumers()) is None:
            return [None]
        return await asyncio.gather(*(consumer.progress() for consumer in consumers))
