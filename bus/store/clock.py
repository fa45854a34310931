"""Telling when the ledger's clock has jumped, so that a short jump does nothing irreversible.

Each machine compares the clock with its own uptime. It trusts a new difference between the two
only once that has lasted for `SETTLE_SECONDS`.
"""

import socket
import time
from typing import NamedTuple

from fiamme.bus.ledger.transaction import Transaction

from .processes import this_machine

SETTLE_SECONDS = 10.0
TOLERANCE_SECONDS = 2.0
_UPTIME = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # it counts a suspend too


class Reading(NamedTuple):
    passed: float
    """The latest time that has certainly come. Normally that is now."""
    jumped: bool
    """The clock has jumped a moment ago, and may jump back."""


def read(tx: Transaction) -> Reading:
    machine, uptime = this_machine() or socket.gethostname(), time.clock_gettime(_UPTIME)
    offset, trusted, since = tx.now - uptime, None, uptime
    for trusted, latest, latest_since in tx.run("read_clock", machine=machine):
        if _same(offset, latest) and latest_since <= uptime:
            since = latest_since
        if uptime - since >= SETTLE_SECONDS or (trusted is not None and _same(offset, trusted)):
            trusted = offset
    if trusted is None and not tx.run("other_clocks", machine=machine):
        trusted = offset
    tx.defer(_write, [{"machine": machine, "trusted": trusted, "latest": offset, "since": since}])
    if trusted is None:  # after a reboot, or on a new host
        return Reading(tx.value("clock_seen", before=tx.now - SETTLE_SECONDS) or 0.0, False)
    if trusted == offset:
        return Reading(tx.now, False)
    return Reading(min(tx.now, uptime + trusted), True)


def _write(tx: Transaction, readings: list[dict[str, object]]) -> None:
    """A machine's processes share its row, so it is written last and locked briefly."""
    tx.run("write_clock", now=tx.now, **readings[-1])


def undo_jump(tx: Transaction, seen: float = 0.0) -> None:
    """Bring back the due times that were written while the clock was ahead.

    `seen` is a time that the clock has shown. The workers' last heartbeats count too.
    """
    peak, future = max(seen, tx.value("last_heartbeat") or 0.0), tx.now + SETTLE_SECONDS
    if peak > future:
        tx.run("undo_jump_for_postponed", now=tx.now, future=future)
        tx.run("undo_jump_for_admitted", now=tx.now, future=future, peak=peak)


def _same(offset: float, other: float) -> bool:
    return abs(offset - other) <= TOLERANCE_SECONDS
