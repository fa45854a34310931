"""Recording duplicates, and answering those that were sent as requests."""

from collections.abc import Callable

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.text import printable
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.fingerprints import fingerprint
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


def early_requests(tx: Transaction, envelopes: list[Envelope]) -> Callable[[], dict[str, set[str]]]:
    """A copy's notice can arrive before the original. Gives such copies' reply tokens, by id."""
    named = {(e.session, e.id, e.time) for e in envelopes if e.named}
    if tx.concurrent:
        tx.lock("request", *{_lock_key(id) for _, id, _ in named}, shared=True)
    rows = tx.send("early_requests", list(named))

    def by_id() -> dict[str, set[str]]:
        tokens: dict[str, set[str]] = {}
        for id, token in rows():
            tokens.setdefault(id, set()).add(token)
        return tokens

    return by_id


def _lock_key(id: str) -> str:
    """Ids share a few locks, so that a large batch needs no more."""
    return fingerprint(id)[0]


def _answer(tx: Transaction, id: str, token: str) -> None:
    tx.lock("request", _lock_key(id))
    # The unfinished rows are read first. One that finishes meanwhile is then found in the inbox.
    numbers = tx.send("unfinished_handlings", id=id)
    finished = tx.run("finished_handlings", id=id)
    if finished and finished[0][0] == "done":
        _, _, content_type, result = finished[0]
        stored = Answer("ok", result or b"", content_type) if content_type else work.NO_RESULT
        outbox.answer(tx, token, stored)
        return
    unfinished = [work.load(tx, seq) for (seq,) in numbers()]
    for row in unfinished:
        waiting = [other for other in (row.reply or "").split() if other != token]
        tx.run("set_reply", seq=row.seq, reply=" ".join([*waiting[1 - MOST_WAITING :], token]))
        if row.incident:
            incidents.answer_held(tx, token, row.incident, row.reason or "")
    if finished and not unfinished:
        outbox.answer(tx, token, Answer("skipped", finished[0][1].encode()))
