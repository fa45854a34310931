"""One unfinished message in the ledger, and the moves that it can make."""

from typing import NamedTuple

import msgspec

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.outgoing import answer_to, freed_notice


class Claim(msgspec.Struct, gc=False):
    """A worker's right to handle a message. It holds only while the ledger has the same fence."""

    seq: int
    fence: int
    agent: str
    envelope: Envelope
    headers: bytes
    body: bytes
    failures: int = 0
    crashes: int = 0
    serial: str | None = None


class Work(NamedTuple):
    seq: int
    agent: str
    id: str
    session: str
    subject: str
    named: int
    state: str
    owner: str | None
    fence: int
    serial: str | None
    reply: str | None
    incident: str | None
    reason: str | None


def load(tx: Transaction, seq: int) -> Work:
    return Work(*tx.run("work_row", seq=seq)[0])


def owned(tx: Transaction, claims: list[Claim]) -> list[Work | None]:
    """None for a claim that has passed to another worker."""
    rows = tx.batch("owned_work", [(claim.seq,) for claim in claims], owner=tx.owner)
    ours = {(work.seq, work.fence): work for work in map(Work._make, rows)}
    return [ours.get((claim.seq, claim.fence)) for claim in claims]


def retire(tx: Transaction, outcome: str, rows: list[Row]) -> None:
    """Move rows of (seq, started, reason, sent, result type, result) to the inbox."""
    tx.batch("insert_inbox", rows, outcome=outcome, now=tx.now)
    tx.batch("delete_work", [row[:1] for row in rows])


def skip(tx: Transaction, work: Work, reason: str, *, whole_session: bool) -> None:
    retire(tx, "skipped", [(work.seq, None, reason, None, None, None)])
    if work.named:
        tx.outgoing.append(freed_notice(work.id))
    answer(tx, work.reply, Answer("skipped", reason.encode(), whole_session=whole_session))
    unblock(tx, work.serial)


def postpone(tx: Transaction, work: Work, delay: float, failure: str | None = None) -> None:
    failed = int(failure is not None)
    tx.run("postpone_work", seq=work.seq, due=tx.now + delay, failed=failed, reason=failure)
    tx.wake = True


def queue_behind(tx: Transaction, work: Work, serial: str) -> None:
    """For a message whose serial key was not known when it was claimed."""
    state = "blocked" if tx.batch("taken_serials", [(serial,)]) else "ready"
    tx.run("queue_behind_serial", seq=work.seq, state=state, serial=serial)
    tx.wake = True


def unblock(tx: Transaction, serial: str | None) -> None:
    """Of the rows with one serial key, all but one are blocked. That one has just left."""
    if serial:
        tx.run("unblock_serial", serial=serial)
        tx.wake = True


def answer(tx: Transaction, tokens: str | None, outcome: Answer) -> None:
    for token in (tokens or "").split():
        tx.outgoing.append(answer_to(token, outcome))


def event(tx: Transaction, seq: int, kind: str, /, **detail: object) -> None:
    tx.batch("insert_events", [(seq, kind, tx.now, msgspec.json.encode(detail).decode())])
