"""A worker's lease, which covers all that it has claimed, and taking over from a lapsed one."""

import os
import socket
import time

from msgspec import Struct

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction

from . import journal, processes, work
from .events import LeaseLapsed, WorkerLost

LONGEST_STRETCH = 3600.0
STRETCH_FOR_SECONDS = 600.0


class Activity(Struct):
    """What one agent is doing in one worker. The workers table has one for each, by name."""

    patterns: list[str] = []
    running: int = 0
    oldest: float | None = None
    """When its longest-running handler started."""
    overdue: int = 0
    """Handlers that go on although their timeout has cancelled them."""


class Lease:
    def __init__(self, seconds: float) -> None:
        self.id = os.urandom(8).hex()
        self.seconds = seconds
        self.interval = seconds / 4
        self.agents = "{}"
        """What each agent is doing, as JSON, for `fiamme status`."""
        self._renewed: float | None = None
        self._recovered = 0.0
        self._ended = False
        self._promised = seconds
        self._stretch, self._stretch_ends = 0.0, 0.0

    def stretch(self, blocked: float) -> None:
        """After the event loop was blocked, ask for a lease that would have covered it.

        Without it, replicas would take over from each other for ever if a handler always blocks.
        """
        self._stretch = min(2 * blocked + self.seconds, LONGEST_STRETCH)
        self._stretch_ends = time.monotonic() + max(STRETCH_FOR_SECONDS, self._stretch)

    def before_write(self, tx: Transaction) -> None:
        """Renew the lease if that is due. So a worker never claims anything without a lease."""
        silence = 0.0 if self._renewed is None else tx.now - self._renewed
        length = self._stretch if time.monotonic() < self._stretch_ends else self.seconds
        recent = self._renewed is not None and 0 <= silence < self.interval * 0.9
        if self._ended or (recent and length == self._promised):
            return
        if silence > self._promised:
            self._recovered = tx.now
            tx.events.append(LeaseLapsed(silence))
        tx.run(
            "renew_lease",
            id=self.id,
            host=socket.gethostname(),
            machine=processes.this_machine(),
            pid=os.getpid(),
            now=tx.now,
            expires=tx.now + length,
            agents=self.agents,
        )

        def renewed() -> None:
            self._renewed, self._promised = tx.now, length

        tx.callbacks.append(renewed)

    def departed(self, workers: list[Row], now: float) -> list[Row]:
        """The workers that are gone. After a ledger outage, the others get time to renew first."""
        steady = now > self._recovered + self.seconds / 2
        return [
            (id, pid)
            for id, machine, pid, expires in workers
            if id != self.id and ((steady and expires < now) or processes.is_dead(machine, pid))
        ]

    def take_over(self, tx: Transaction) -> None:
        for id, pid in self.departed(tx.run("running_workers"), tx.now):
            taken = _release(tx, id, crashed=True)
            journal.add_event(tx, taken, "takeover")
            tx.events.append(WorkerLost(pid, len(taken)))

    def end(self, tx: Transaction) -> None:
        _release(tx, self.id, crashed=False)
        tx.callbacks.append(lambda: setattr(self, "_ended", True))


def _release(tx: Transaction, owner: str, *, crashed: bool) -> list[int]:
    tx.run("end_worker", id=owner, state="lost" if crashed else "stopped")
    tx.run("take_back_outbox", owner=owner)
    return work.take_back(tx, owner, crashed=crashed)
