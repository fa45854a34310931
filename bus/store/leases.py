"""A worker's lease, which covers all that it has claimed, and taking over from a lapsed one."""

import contextlib
import os
import socket
import time
from functools import cache
from pathlib import Path

from msgspec import Struct

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction

SUSPECT_AFTER_CRASHES = 2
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


class Lapse(Struct, frozen=True):
    """This worker was silent for longer than its lease, so others may have taken its work."""

    seconds: float


class Takeover(Struct, frozen=True):
    pid: int
    messages: int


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

        Otherwise replicas would take a handler that always blocks from each other for ever.
        """
        self._stretch = min(2 * blocked + self.seconds, LONGEST_STRETCH)
        self._stretch_ends = time.monotonic() + max(STRETCH_FOR_SECONDS, self._stretch)

    def renew_if_due(self, tx: Transaction) -> None:
        """Starts every write, so that a worker that was given up never claims without a lease."""
        silence = 0.0 if self._renewed is None else tx.now - self._renewed
        length = self._stretch if time.monotonic() < self._stretch_ends else self.seconds
        recent = self._renewed is not None and 0 <= silence < self.interval * 0.9
        if self._ended or (recent and length == self._promised):
            return
        if silence > self._promised:
            self._recovered = tx.now
            tx.news.append(Lapse(silence))
        tx.run(
            "renew_lease",
            id=self.id,
            host=socket.gethostname(),
            machine=this_machine(),
            pid=os.getpid(),
            now=tx.now,
            expires=tx.now + length,
            agents=self.agents,
        )

        def renewed() -> None:
            self._renewed, self._promised = tx.now, length

        tx.callbacks.append(renewed)

    def departed(self, workers: list[Row], now: float) -> list[Row]:
        """After an outage of the ledger every lease has lapsed, so others get time to return."""
        steady = now > self._recovered + self.seconds / 2
        return [
            (id, pid)
            for id, machine, pid, expires in workers
            if id != self.id and ((steady and expires < now) or is_dead(machine, pid))
        ]

    def take_over(self, tx: Transaction) -> None:
        for id, pid in self.departed(tx.run("running_workers"), tx.now):
            taken = _release(tx, id, "lost")
            tx.batch("insert_events", [(seq, "takeover", tx.now, "{}") for (seq,) in taken])
            tx.news.append(Takeover(pid, len(taken)))

    def end(self, tx: Transaction) -> None:
        _release(tx, self.id, "stopped")
        tx.callbacks.append(lambda: setattr(self, "_ended", True))


def _release(tx: Transaction, owner: str, state: str) -> list[Row]:
    tx.wake = True
    tx.run("end_worker", id=owner, state=state)
    tx.run("take_back_outbox", owner=owner)
    died = int(state == "lost")
    return tx.run("take_back_work", owner=owner, died=died, suspect=SUSPECT_AFTER_CRASHES)


@cache
def this_machine() -> str:
    """Equal for processes that see the same process ids. Empty where that cannot be told."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return ""


def is_dead(machine: str, pid: int) -> bool:
    """A neighbour that is certainly gone need not be waited for."""
    if not machine or machine != this_machine():
        return False
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False
