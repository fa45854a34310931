"""Recording duplicates, and answering those that were sent as requests."""

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.text import printable
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.notices import Answer

from . import incidents, outbox, work
from .events import DuplicateStopped

MOST_WAITING = 64


def record(tx: Transaction, token: str, duplicate: DuplicateStopped) -> None:
    copy = duplicate.copy
    if not tx.run(
        "insert_duplicate",
        token=token,
        layer=duplicate.layer,
        id=copy.id,
        session=copy.session,
        parent=copy.parent,
        parent_session=copy.parent_session,
        source=printable(copy.source),
        agent=duplicate.agent,
        subject=printable(copy.subject),
        rule=copy.rule,
        time=copy.time,
        reply=copy.reply,
    ):
        return
    tx.events.append(duplicate)
    if copy.reply:
        _answer(tx, copy.id, copy.reply)


def early_requests(tx: Transaction, envelopes: list[Envelope]) -> dict[str, set[str]]:
    """A copy's notice can arrive before the original. Gives such copies' reply tokens, by id."""
    named = {(e.session, e.id, e.time) for e in envelopes if e.named}
    tokens: dict[str, set[str]] = {}
    for id, token in tx.batch("early_requests", list(named)):
        tokens.setdefault(id, set()).add(token)
    return tokens


def _answer(tx: Transaction, id: str, token: str) -> None:
    finished = tx.run("finished_handlings", id=id)
    if finished and finished[0][0] == "done":
        _, _, content_type, result = finished[0]
        stored = Answer("ok", result or b"", content_type) if content_type else work.NO_RESULT
        outbox.answer(tx, token, stored)
        return
    unfinished = [work.load(tx, seq) for (seq,) in tx.run("unfinished_handlings", id=id)]
    for row in unfinished:
        waiting = [other for other in (row.reply or "").split() if other != token]
        tx.run("set_reply", seq=row.seq, reply=" ".join([*waiting[1 - MOST_WAITING :], token]))
        if row.incident:
            incidents.answer_held(tx, token, row.incident, row.reason or "")
    if finished and not unfinished:
        outbox.answer(tx, token, Answer("skipped", finished[0][1].encode()))
