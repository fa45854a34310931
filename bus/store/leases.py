"""A worker's lease, which covers all that it has claimed, and taking over from a lapsed one."""

import os
import socket
import threading
import time
from collections import deque

from msgspec import Struct

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.replay import CALLS

from . import journal, processes, work
from .events import LeaseLapsed, LostAttempt, WorkerLost

LONGEST_STRETCH = 3600.0
STRETCH_FOR_SECONDS = 600.0
MOST_MISSED_BEATS = 8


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
        self._steady_since = 0.0
        """From then on, this worker has renewed without a gap."""
        self._beats: deque[float] = deque([0.0], MOST_MISSED_BEATS)
        """Its latest renewals that lie an interval apart."""
        self._renewing = threading.Lock()
        self._ended = False
        self._promised = seconds
        self._stretch, self._stretch_ends = 0.0, 0.0

    def stretch(self, blocked: float) -> None:
        """After the event loop was blocked, ask for a lease that would have covered it.

        Without it, replicas would take over from each other for ever if a handler always blocks.
        """
        self._stretch = min(2 * blocked + self.seconds, LONGEST_STRETCH)
        self._stretch_ends = time.monotonic() + max(STRETCH_FOR_SECONDS, self._stretch)

    def before_commit(self, tx: Transaction) -> None:
        """Renew the lease, so that a worker never claims anything without one.

        A concurrent transaction always renews. The row's lock then puts it before or after any
        takeover, which therefore misses none of its claims.
        """
        now = tx.database.now()
        length = self._stretch if time.monotonic() < self._stretch_ends else self.seconds
        recent = self._renewed is not None and 0 <= now - self._renewed < self.interval * 0.9
        if self._ended or (recent and length == self._promised and not tx.concurrent):
            return
        tx.run(
            "renew_lease",
            id=self.id,
            host=socket.gethostname(),
            machine=processes.this_machine(),
            pid=os.getpid(),
            length=length,
            agents=self.agents,
        )
        tx.callbacks.append(lambda: self._note_renewal(tx, now, length))

    def _note_renewal(self, tx: Transaction, now: float, length: float) -> None:
        with self._renewing:
            if self._renewed is not None and now - self._renewed > self._promised:
                tx.events.append(LeaseLapsed(now - self._renewed))
            if not self._is_steady(now):
                self._steady_since = tx.database.now()
            if abs(now - self._beats[-1]) >= self.interval * 0.9:
                self._beats.append(now)
            self._renewed, self._promised = now, length

    def _is_steady(self, now: float) -> bool:
        return self._renewed is not None and now - self._renewed <= self.seconds / 2

    def departed(self, workers: list[Row], now: float) -> list[Row]:
        """The workers that are gone.

        An outage lapses every lease. So a silent worker is gone only once this one has seen the
        ledger work for a whole lease, or has renewed many times without it.
        """
        watched = now - self._steady_since if self._is_steady(now) else 0.0

        def lapsed(seen: float, expires: float) -> bool:
            fair = watched >= min(self.seconds, expires - seen) or self._beats[0] > seen
            return fair and expires < now

        return [
            (id, pid)
            for id, machine, pid, seen, expires in workers
            if id != self.id and (lapsed(seen, expires) or processes.is_dead(machine, pid))
        ]

    def take_over(self, tx: Transaction) -> None:
        for id, pid in self.departed(tx.run("running_workers"), tx.now):
            tx.database.end_transactions_of(id)
            if self.departed(locked := tx.run("lock_worker", id=id), tx.now):
                attempts, expired = _attempts_of(tx, id), min(tx.now, locked[0][-1])
                taken = _release(tx, id, crashed=True)
                journal.add_event(tx, taken, "takeover")
                tx.events.append(WorkerLost(pid, len(taken), attempts, expired))

    def end(self, tx: Transaction) -> None:
        _release(tx, self.id, crashed=False)
        self._ended = True  # at once, or this very commit would renew the lease


def _attempts_of(tx: Transaction, owner: str) -> list[LostAttempt]:
    attempts = {row[0]: LostAttempt._make((*row, {})) for row in tx.run("claims_of", owner=owner)}
    records = tx.run("calls_of", owner=owner, calls=CALLS)
    answered = {(seq, name) for seq, kind, name, _, _ in records if kind != CALLS}
    for seq, kind, name, started, ids in records:
        if kind == CALLS and any(
            (seq, f"{name} {id}") not in answered for id in ids.decode().split()
        ):
            attempts[seq].calls[name] = started
    return list(attempts.values())


def _release(tx: Transaction, owner: str, *, crashed: bool) -> list[int]:
    tx.run("end_worker", id=owner, state="lost" if crashed else "stopped")
    tx.run("take_back_outbox", owner=owner)
    tx.run("delete_permits_of_worker", owner=owner)
    tx.run("stamp_uses_of_worker", owner=owner, now=tx.now)
    return work.take_back(tx, owner, crashed=crashed)
