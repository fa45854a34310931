"""Ending the wait of messages that no worker is running: deadlocks, and limits that have passed."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.verdicts import Verdict

from . import sessions, verdicts, work
from .verdicts import Stop
from .work import Claim, Work

BATCH = 500
SOON_SECONDS = 5.0
DEADLOCK = (
    "deadlock: its serial key belongs to a handler that waits for a key of this call's caller; "
    "catch TaskFailed, cancel one of the sessions, or publish the message instead of calling it"
)


class Thresholds(NamedTuple):
    """The lowest limits that the settings give any message."""

    max_age: float
    max_tokens: float
    max_cost: float


def deadlocked(tx: Transaction) -> list[int]:
    """The newest call of each cycle of serial keys."""
    calls: dict[str, dict[str, list[int]]] = {}
    for held, wanted, seq in _blocked_calls(tx):
        calls.setdefault(held, {}).setdefault(wanted, []).append(seq)
    victims: list[int] = []
    while True:
        try:
            TopologicalSorter(calls).prepare()
            return sorted(set(victims))
        except CycleError as error:
            cycle = error.args[1]  # each key is wanted by the holder of the next one
        edges = zip(cycle[1:], cycle, strict=False)
        held, wanted = max(edges, key=lambda edge: calls[edge[0]][edge[1]][-1])
        victims += calls[held].pop(wanted)


def _blocked_calls(tx: Transaction) -> Iterator[tuple[str, str, int]]:
    """For each blocked call: a key that one of its callers still holds, and the key it wants."""
    holders = {key: (session, hop) for key, session, hop in tx.run("serial_holders")}
    for seq, wanted, subject, block in tx.run("blocked_calls"):
        envelope = headers.read(subject, block)
        for key in envelope.chain.holds:
            session, hop = holders.get(key, (None, 0))
            if session == envelope.session and hop < envelope.chain.hop:
                yield key, wanted, seq


def break_deadlocks(tx: Transaction) -> None:
    """A call is skipped rather than held, because a held one would keep blocking its key."""
    for seq in deadlocked(tx):
        if row := _idle(tx, seq):
            work.skip(tx, row, DEADLOCK, whole_session=False)


def near_limits(tx: Transaction, limits: Thresholds, after: int) -> list[tuple[Claim, str]]:
    """Waiting messages that may be past a limit, without bodies, and their handlers' patterns."""
    rows = tx.run(
        "idle_work_near_limits",
        after=after,
        now=tx.now,
        soon=tx.now + SOON_SECONDS,
        begun=tx.now - limits.max_age,
        tokens=limits.max_tokens,
        cost=limits.max_cost,
        limit=BATCH,
    )
    found = [
        (Claim(seq, fence, agent, headers.read(subject, block), block, b"", waited=waited), handler)
        for seq, fence, agent, handler, subject, block, waited in rows
    ]
    sessions.refresh(tx, [claim.envelope for claim, _ in found], fresh=False)
    return found


def stop(tx: Transaction, claim: Claim, heard: list[Verdict], found: Stop | None) -> None:
    """Hold or skip one of those messages, unless it has started meanwhile."""
    if row := _idle(tx, claim.seq):
        verdicts.stop(tx, row, claim, heard, found)


def _idle(tx: Transaction, seq: int) -> Work | None:
    return work.load(tx, seq) if tx.run("lock_idle_work", seq=seq) else None
