"""Telling a message that kills its process from the ones that were merely beside it.

After two deaths a message is a suspect. Suspects start one at a time, and a further death counts
only against those that were running. Each trial is more isolated than the last.
"""

import asyncio

from fiamme.agents.attempt.attempt import Handling
from fiamme.bus.store.incidents import Problem
from fiamme.bus.store.leases import SUSPECT_AFTER_CRASHES

GUILTY_AFTER_CRASHES = 5
HEAD_START_SECONDS = 1.0


async def await_trial(handling: Handling) -> None:
    claim = handling.claim
    if claim.crashes >= GUILTY_AFTER_CRASHES:
        reason = (
            f"its process died {claim.crashes} times while handling it, the last time with nothing "
            "else started; look for a crash, an exit or a lack of memory in the handler"
        )
        signature = ("crashed", claim.agent, handling.lane.handler.pattern)
        handling.interrupt(Problem("failed", signature, reason))
    if claim.crashes >= SUSPECT_AFTER_CRASHES:
        handling.trial = Trial(handling)
        await handling.trial.begin()


class Trial:
    def __init__(self, handling: Handling) -> None:
        self._handling, self._runtime = handling, handling.runtime
        self._in_court = False

    async def begin(self) -> None:
        runtime, crashes = self._runtime, self._handling.claim.crashes
        await runtime.trial.acquire()
        self._in_court = True
        runtime.paused = crashes == GUILTY_AFTER_CRASHES - 1
        await self._handling.write(lambda tx, work: tx.run("set_on_trial", seq=work.seq, on=1))
        if crashes == SUSPECT_AFTER_CRASHES:
            asyncio.get_running_loop().call_later(HEAD_START_SECONDS, self.make_way)

    def make_way(self) -> None:
        """Let the next suspect start."""
        if self._in_court:
            self._in_court = self._runtime.paused = False
            self._runtime.trial.release()
            self._runtime.on_room()

    def adjourn(self) -> None:
        """A handler that only waits kills nothing, so a death must not count against it."""
        self.make_way()
        write = self._handling.try_write(
            lambda tx, work: tx.run("set_on_trial", seq=work.seq, on=0)
        )
        write.add_done_callback(lambda done: done.exception())
