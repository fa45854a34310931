"""Time in a test: when nothing can happen now, it jumps to the next thing that is due."""

import asyncio
import math
from functools import partial

from fiamme.agents.worker.worker import Worker
from fiamme.bus.store import outlook

_STATES = {"claimed": "still running", "ready": "trying again", "blocked": "behind a serial key"}


class Clock:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.lock = asyncio.Lock()
        """Hold it while the worker is replaced."""

    async def until_due(self) -> float | None:
        """The seconds until something is due, or infinity. None while work is in progress."""
        async with self.lock:
            if failure := self.worker.scheduler.failure:
                raise failure
            pending = await self.worker.idleness.pending()
        if not self.worker.scheduler.accepting:  # it is about to be replaced
            return None
        # A handler that waits for a sub-task may be waiting for the clock, if anything is due.
        if pending is None or (pending.claimed and pending.due_in == math.inf):
            return None
        return pending.due_in

    async def advance(self, seconds: float) -> None:
        async with self.lock:
            await self.worker.services.ledger.write(partial(outlook.hasten, seconds=seconds))

    async def unfinished(self) -> str:
        """Describe the work that is not finished."""
        async with self.lock:
            groups, busiest = await self.worker.services.ledger.read(outlook.unfinished)
        found = [
            f"{agent} on {subject} is {_STATES[state]}" + (f" ({count})" if count > 1 else "")
            for agent, subject, state, count in groups
        ]
        for agent, subject, count in busiest:
            if count > 1:
                found.append(f"{agent} has handled {count} messages on {subject}")
        return "; ".join(found) or "messages are still on their way"
