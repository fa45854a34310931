"""Telling a message that kills its process from the ones that were merely beside it.

After two deaths a message is a suspect. Suspects start one at a time, and a further death counts
only against those that had started. Each trial is more isolated than the last.
"""

import asyncio

from fiamme.bus.inbox.incidents import Problem
from fiamme.bus.ledger.leases import SUSPECT_AFTER_CRASHES

from .handling import Handling

GUILTY_AFTER_CRASHES = 5
HEAD_START_SECONDS = 1.0


async def await_trial(handling: Handling) -> None:
    claim, runtime = handling.claim, handling.runtime
    if claim.crashes < SUSPECT_AFTER_CRASHES:
        return
    if claim.crashes >= GUILTY_AFTER_CRASHES:
        reason = (
            f"its process died {claim.crashes} times while handling it, the last time with nothing "
            "else started; look for a crash, an exit or a lack of memory in the handler"
        )
        signature = ("crashed", claim.agent, handling.lane.handler.pattern)
        handling.interrupt(Problem("failed", signature, reason))
    await runtime.trial.acquire()

    def end_trial() -> None:
        if handling.end_trial:
            handling.end_trial, runtime.paused = None, False
            runtime.trial.release()
            runtime.on_room()

    handling.end_trial = end_trial
    runtime.paused = claim.crashes == GUILTY_AFTER_CRASHES - 1
    await handling.write(lambda tx, work: tx.run("put_on_trial", seq=work.seq))
    if claim.crashes == SUSPECT_AFTER_CRASHES:
        asyncio.get_running_loop().call_later(HEAD_START_SECONDS, end_trial)
