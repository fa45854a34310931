"""Postponing a message that raised `Retry`, which costs no attempt and so may never end."""

from fiamme.bus.ledger.transaction import Transaction

from . import stalls, work
from .stalls import Stall
from .work import Claim, Work

MOST_RETRIES = 100
SHORTEST_DELAY_AFTER_THAT = 1.0


def postpone(tx: Transaction, row: Work, claim: Claim, delay: float) -> None:
    for in_a_row, handler in tx.run("count_retry", seq=row.seq, fence=row.fence):
        if in_a_row >= MOST_RETRIES:
            delay = max(delay, SHORTEST_DELAY_AFTER_THAT)
        if in_a_row == MOST_RETRIES:
            reason = (
                f"Retry has postponed a message {MOST_RETRIES} times in a row; it goes on at most "
                "once a second, and the handler can give up by looking at ctx.retries"
            )
            stalls.report(tx, Stall.of(claim, "retries", handler, reason))
    work.postpone(tx, row, delay)
