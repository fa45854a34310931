"""Reporting that an attempt's work is not moving."""

import asyncio
from functools import partial
from typing import Any

from msgspec.structs import replace

from fiamme.bus.background import unawaited
from fiamme.bus.store import stalls
from fiamme.bus.store.stalls import Stall

from .attempt import Attempt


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
