"""No duplicate is silent: each is recorded, and one that asks for an answer gets it."""

from typing import Literal

from msgspec import Struct

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.text import printable
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.notices import Answer, DuplicateNotice

from . import incidents
from . import work as moves

MOST_WAITING = 64
NOTHING = Answer("ok", b"null", "application/json")


class Duplicate(Struct, frozen=True):
    layer: Literal["broker", "inbox"]
    copy: DuplicateNotice
    agent: str | None = None


def record(tx: Transaction, token: str, duplicate: Duplicate) -> None:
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
    tx.news.append(duplicate)
    if copy.reply:
        _answer(tx, copy.id, copy.reply)


def early_requests(tx: Transaction, envelopes: list[Envelope]) -> dict[str, set[str]]:
    """Answer tokens by id, of copies whose notice came before the message that they repeat."""
    named = {(e.session, e.id, e.time) for e in envelopes if e.named}
    tokens: dict[str, set[str]] = {}
    for id, token in tx.batch("early_requests", list(named)):
        tokens.setdefault(id, set()).add(token)
    return tokens


def _answer(tx: Transaction, id: str, token: str) -> None:
    finished = tx.run("finished_handlings", id=id)
    if finished and finished[0][0] == "done":
        _, _, content_type, result = finished[0]
        stored = Answer("ok", result or b"", content_type) if content_type else NOTHING
        moves.answer(tx, token, stored)
        return
    unfinished = [moves.load(tx, seq) for (seq,) in tx.run("unfinished_handlings", id=id)]
    for work in unfinished:
        waiting = [other for other in (work.reply or "").split() if other != token]
        tx.run("set_reply", seq=work.seq, reply=" ".join([*waiting[1 - MOST_WAITING :], token]))
        if work.incident:
            incidents.answer_held(tx, token, work.incident, work.reason or "")
    if finished and not unfinished:
        moves.answer(tx, token, Answer("skipped", finished[0][1].encode()))
