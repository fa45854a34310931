"""Time in a test: when nothing can happen now, it jumps to the next thing that is due."""

import asyncio
import math
from functools import partial

from fiamme.agents.worker.worker import Worker
from fiamme.bus.store import outlook, stalls

_STATES = {"claimed": "still running", "ready": "trying again", "blocked": "behind a serial key"}


class Clock:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.lock = asyncio.Lock()
        """Hold it while the worker is replaced."""

    async def until_due(self, *, or_unheard: bool = False) -> float | None:
        """The seconds until something is due, or infinity. None while work is in progress.

        With `or_unheard`, a call that no agent subscribes to does not count as in progress.
        """
        async with self.lock:
            worker, stall = self.worker, None
            ledger, waits = worker.services.ledger, worker.services.waits
            if failure := worker.scheduler.failure:
                raise failure
            pending = await worker.idleness.pending()
            if pending is not None and (len(waits) > 0 or await ledger.read(stalls.exist)):
                await worker.delivery_check.check()
                await worker.watchdog.check()
                stall = await ledger.read(stalls.next_due)
                pending = await worker.idleness.pending()
        if pending is None or not worker.scheduler.accepting:  # it is about to be replaced
            return None
        times = [pending.due_in, stall, *(wait.seconds_left() for wait in waits)]
        gap = min(seconds for seconds in times if seconds is not None)
        # A handler that waits for a sub-task may be waiting for the clock, if anything is due.
        moving = pending.claimed and not (or_unheard and waits and self._all_unheard())
        return None if gap <= 0 or (moving and gap == math.inf) else gap

    def _all_unheard(self) -> bool:
        """Every session in progress has a call that no agent subscribes to."""
        waits = self.worker.services.waits
        sessions = {wait.claim.envelope.session for wait in waits if wait.is_unheard}
        return all(a.claim.envelope.session in sessions for a in self.worker.scheduler.attempts)

    async def advance(self, seconds: float) -> None:
        async with self.lock:
            for wait in self.worker.services.waits:
                if (left := wait.seconds_left()) is not None:
                    wait.end_in(left - seconds)
            await self.worker.services.ledger.write(partial(outlook.hasten, seconds=seconds))

    async def unfinished(self) -> str:
        """Describe the work that is not finished."""
        async with self.lock:
            groups, busiest = await self.worker.services.ledger.read(outlook.unfinished)
        found = [
            f"{agent} on {subject} is {_STATES[state]}" + (f" ({count})" if count > 1 else "")
            for agent, subject, state, count in groups
        ]
        waits = self.worker.services.waits
        found += sorted({f"no agent subscribes to {w.subject}" for w in waits if w.is_unheard})
        for agent, subject, count in busiest:
            if count > 1:
                found.append(f"{agent} has handled {count} messages on {subject}")
        return "; ".join(found) or "messages are still on their way"
