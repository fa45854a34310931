"""The calls that handlers wait for. A call has no row of its own until an agent receives it."""

from collections.abc import Iterator
from typing import NamedTuple

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.replay import AWAITING, CALLS


class OpenCalls(NamedTuple):
    """One `ctx.call` or `ctx.gather`."""

    session: str
    caller: int
    """The calling message's number in the ledger."""
    subject: str
    time: float
    ids: list[str]


def open_calls(tx: Transaction, sessions: list[str]) -> Iterator[OpenCalls]:
    rows = tx.batch("open_calls", [(id,) for id in sessions], awaiting=AWAITING, calls=CALLS)
    for session, caller, subject, time, ids in rows:
        yield OpenCalls(session, caller, subject.decode(), time, ids.decode().split())
