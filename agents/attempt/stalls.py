"""Reporting that an attempt's work is not moving."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from fiamme.bus.background import unawaited
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import stalls
from fiamme.bus.store.stalls import Stall

from .attempt import Attempt

LONG_WAIT_SECONDS = 60.0


def report_overrun(attempt: Attempt, what: str, running: asyncio.Future[Any]) -> None:
    """Keep an `unattended` incident open until `running` is done, or this worker has gone.

    `what` goes on past the handler's timeout, such as "the thread of step 'draft'". Call this
    after a grace period, because it announces at once. The attempt may have ended.
    """
    if running.done():
        return
    services = attempt.services
    reason = f"{what} goes on past its timeout; restart the process if it never returns"
    names = what, str(attempt.claim.fence)
    stall = Stall.of(attempt.claim, "overrun", attempt.handler.pattern, reason, *names)
    stall = replace(stall, owner=services.lease.id)
    unawaited(services.ledger.write(partial(stalls.report, stall=stall)))
    end = partial(stalls.end, keys=[stall.key])
    running.add_done_callback(lambda _: unawaited(services.ledger.write(end)))


@contextmanager
def reported_if_long(
    attempt: Attempt, reason: str, name: str, applies: Callable[[Transaction], bool] | None = None
) -> Iterator[None]:
    """Surrounds a wait that no timeout ends, and that may be part of a deadlock."""
    ledger, is_reported = attempt.services.ledger, False
    reason += "; if that waits for this message in turn, `fiamme cancel` one of their sessions"
    stall = Stall.of(attempt.claim, "long_wait", attempt.handler.pattern, reason, name)

    async def watch() -> None:
        nonlocal is_reported
        while not is_reported:
            await asyncio.sleep(LONG_WAIT_SECONDS)
            with suppress(Unavailable):
                is_reported = applies is None or await ledger.read(applies)
        owned = replace(stall, owner=attempt.services.lease.id)
        await ledger.write(partial(stalls.report, stall=owned))

    watching = unawaited(asyncio.create_task(watch()))
    try:
        yield
    finally:
        watching.cancel()
        if is_reported:
            unawaited(ledger.write(partial(stalls.end, keys=[stall.key])))
