"""Telling that nothing is running, waiting, unsent or due within a minute."""

import asyncio
import contextlib
from collections.abc import Callable

from fiamme.bus.broker.consumer import PullConsumer
from fiamme.protocols.errors import BrokerError, LedgerError

from .queue import Lane
from .runtime import Runtime

SOON_SECONDS = 60.0


async def until_idle(
    runtime: Runtime, lanes: dict[tuple[str, str], Lane], feeds: Callable[[], list[PullConsumer]]
) -> None:
    def busy() -> bool:
        queued = any(lane.queue or lane.incoming for lane in lanes.values())
        return bool(runtime.handlings) or runtime.outbox.busy or queued

    async def in_broker() -> list[int | None]:
        return await asyncio.gather(*(feed.progress() for feed in feeds()))

    async def in_ledger() -> bool:
        # As a write, it follows whatever this process has queued.
        return await runtime.ledger.write(
            lambda tx: bool(
                tx.batch("anything_pending", list(lanes), now=tx.now, soon=tx.now + SOON_SECONDS)
            )
        )

    pause = 0.005
    while True:
        if not busy():
            # A message is always in the ledger or the broker, and passes from one to the other by
            # being in both. So an empty ledger between two equal, empty brokers proves it.
            with contextlib.suppress(BrokerError, LedgerError):
                before = await in_broker()
                empty = None not in before and not await in_ledger()
                if empty and before == await in_broker() and not busy():
                    return
            pause = min(pause * 1.5, 0.25)
        await asyncio.sleep(min(pause, 0.02) if busy() else pause)
