"""Reporting that an attempt's work is not moving."""

import asyncio
from functools import partial
from typing import Any

from fiamme.bus.background import unawaited
from fiamme.bus.store import stalls
from fiamme.bus.store.stalls import Cause, Stall
from fiamme.protocols.wire.fingerprints import fingerprint

from .attempt import Attempt


def stall_of(attempt: Attempt, cause: Cause, reason: str, *names: str, **changes: Any) -> Stall:
    """`names` tell apart the stalls that one message has for one cause."""
    claim = attempt.claim
    fields: dict[str, Any] = {"topic": attempt.handler.pattern, "subject": claim.envelope.subject}
    return Stall(
        cause=cause,
        agent=claim.agent,
        item=fingerprint(claim.envelope.id, *names),
        reason=reason,
        session=claim.envelope.session,
        headers=claim.headers,
        handling=claim.seq,
        **fields | changes,
    )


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
    stall = stall_of(attempt, "overrun", reason, *names, owner=services.lease.id)
    unawaited(services.ledger.write(partial(stalls.report, stall=stall)))
    end = partial(stalls.end, keys=[stall.key])
    running.add_done_callback(lambda _: unawaited(services.ledger.write(end)))
