"""Time in a test: when nothing can happen now, it jumps to the next thing that is due."""

import asyncio

from fiamme.agents.worker.worker import Worker
from fiamme.bus.ledger.transaction import Transaction

_STATES = {"claimed": "still running", "ready": "trying again", "blocked": "behind a serial key"}


class Clock:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._runtime = worker, worker.runtime

    async def lull(self) -> float | None:
        """None while anything moves. Else the seconds until something is due, or infinity."""
        if self._runtime.failure:
            raise self._runtime.failure
        if self._is_busy():
            return None
        # As in agents/idleness.py: a still ledger between two equal, empty brokers proves it.
        before = await self._deliveries()
        if None in before:
            return None
        gap = await self._runtime.ledger.write(self._gap)
        return gap if before == await self._deliveries() and not self._is_busy() else None

    async def advance(self, seconds: float) -> None:
        def hasten(tx: Transaction) -> None:
            tx.run("kit_hasten_work", seconds=seconds)
            tx.run("kit_hasten_outbox", seconds=seconds)
            tx.wake = True

        await self._runtime.ledger.write(hasten)

    async def unfinished(self) -> str:
        """What keeps the cascade going, in words."""
        read = self._runtime.ledger.read
        found = [
            f"{agent} on {subject} is {_STATES[state]}" + (f" ({count})" if count > 1 else "")
            for agent, subject, state, count in await read(lambda tx: tx.run("kit_unfinished"))
        ]
        for agent, subject, count in await read(lambda tx: tx.run("kit_busiest")):
            if count > 1:
                found.append(f"{agent} has handled {count} messages on {subject}")
        return "; ".join(found) or "messages are still on their way"

    def _is_busy(self) -> bool:
        """A handler that waits for a sub-task may be waiting for the clock."""
        runtime = self._runtime
        queued = any(lane.queue or lane.incoming for lane in self._worker.lanes.values())
        return queued or runtime.outbox.busy or not all(h.waiting for h in runtime.handlings)

    async def _deliveries(self) -> list[int | None]:
        return await asyncio.gather(*(feed.progress() for feed in self._worker.feeds()))

    def _gap(self, tx: Transaction) -> float | None:
        [(claimed, work, outbox, staged)] = tx.run("kit_outlook")
        due = [time for time in (work, outbox) if time is not None]
        if staged or (claimed and not due) or (due and min(due) <= tx.now):
            return None
        return float(min(due, default=float("inf")) - tx.now)
