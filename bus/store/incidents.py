"""Holding messages that cannot go on, until a person decides."""

import os
from base64 import b64encode
from typing import Any, Literal

import msgspec

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.lifecycle import IncidentKind
from fiamme.protocols.text import printable
from fiamme.protocols.wire import headers, identity
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.fingerprints import fingerprint
from fiamme.protocols.wire.notices import INCIDENT_SUBJECT, Answer
from fiamme.protocols.wire.outgoing import Outgoing

from . import work as moves
from .work import Work

SHOWN_MESSAGES = 20
LARGEST_PAYLOAD = 8 << 20


class HeldMessage(msgspec.Struct, frozen=True):
    """A message that waits in an incident."""

    id: str
    session: str
    agent: str
    subject: str
    reason: str
    preview: str
    size: int
    """The payload's, in bytes."""
    payload: str | None = None
    """All of it, up to 8 MiB, if the incident was asked for by an id."""
    payload_base64: str | None = None
    """In place of `payload`, if that is not UTF-8."""


class Incident(msgspec.Struct, frozen=True, kw_only=True):
    """Why some messages were stopped. Times are seconds since 1970."""

    id: str
    kind: IncidentKind
    state: Literal["open", "observed", "resumed", "cancelled"]
    whole_session: bool
    session: str | None
    agent: str | None
    subject: str | None
    reason: str
    evidence: dict[str, Any]
    """By kind: `traceback`; `cycle`, `repeated`, `growth` and `setting`; or `effect` and
    `idempotency_key`."""
    opened: float
    closed: float | None = None
    held: int = 0
    messages: tuple[HeldMessage, ...] = ()
    """The first of the held messages."""


class Opened(msgspec.Struct, frozen=True):
    """News of an incident, with the trace of the message that caused it."""

    incident: Incident
    trace_id: str


class Problem(msgspec.Struct, frozen=True):
    kind: IncidentKind
    signature: tuple[str, ...]
    """Messages with the same signature share an incident, so that a storm is one."""
    reason: str
    evidence: dict[str, Any] = {}
    whole_session: bool = False


def open_incident(
    tx: Transaction,
    problem: Problem,
    agent: str,
    envelope: Envelope,
    *,
    state: Literal["open", "observed"] = "open",
    known_as: str | None = None,
) -> str:
    """The id of the open incident for this problem, which is announced if it is new.

    `known_as` is the id that another ledger gave it. That ledger has announced it.
    """
    signature = fingerprint(state, *problem.signature)
    existing: str | None = tx.value("open_incident_with", signature=signature)
    if existing:
        return existing
    id = known_as or os.urandom(16).hex()
    tx.run(
        "insert_incident",
        id=id,
        signature=signature,
        kind=problem.kind,
        state=state,
        whole_session=int(problem.whole_session),
        session=envelope.session,
        agent=agent,
        subject=envelope.subject,
        reason=printable(problem.reason),
        evidence=msgspec.json.encode(problem.evidence).decode(),
        now=tx.now,
    )
    if not known_as:
        incident = load(tx, id)
        tx.news.append(Opened(incident, envelope.trace_id))
        if not envelope.chain.notice:
            tx.outgoing.append(_notice(incident, agent, envelope))
    return id


def is_observed(tx: Transaction, signature: tuple[str, ...]) -> bool:
    return bool(tx.value("open_incident_with", signature=fingerprint("observed", *signature)))


def hold(tx: Transaction, work: Work, incident: str, reason: str, *, failed: bool = False) -> None:
    reason = printable(reason)
    tx.run("hold_work", seq=work.seq, incident=incident, reason=reason, failed=int(failed))
    moves.event(tx, work.seq, "held", incident=incident, reason=reason)
    answer_held(tx, work.reply, incident, reason)


def answer_held(tx: Transaction, tokens: str | None, incident: str, reason: str) -> None:
    if tokens:
        _, kind, _, whole_session, *_ = tx.run("incident", id=incident)[0]
        moves.answer(
            tx, tokens, Answer("held", reason.encode(), None, kind, incident, bool(whole_session))
        )


def release(tx: Transaction, incident: str) -> None:
    released = tx.run("release_held", id=incident, now=tx.now)
    tx.batch("insert_events", [(seq, "resumed", tx.now, "{}") for (seq,) in released])
    tx.run("close_incident", id=incident, state="resumed", now=tx.now)
    tx.wake = True


def load(tx: Transaction, id: str, *, payloads: bool = False) -> Incident:
    [row] = tx.run("incident", id=id)
    _, kind, state, whole_session, session, agent, subject, reason, evidence, opened, closed = row
    shown = tx.run("held_messages", id=id, limit=SHOWN_MESSAGES)
    return Incident(
        id=id,
        kind=kind,
        state=state,
        whole_session=bool(whole_session),
        session=session,
        agent=agent,
        subject=subject,
        reason=reason,
        evidence=msgspec.json.decode(evidence),
        opened=opened,
        closed=closed,
        held=tx.value("held_count", id=id),
        messages=tuple(_held_message(tx, row, payloads) for row in shown),
    )


def _held_message(tx: Transaction, row: Row, whole: bool) -> HeldMessage:
    seq, id, session, agent, subject, reason, start, size = row
    text = encoded = None
    if whole and size <= LARGEST_PAYLOAD:
        body: bytes = tx.value("held_body", seq=seq)
        try:
            text = body.decode()
        except UnicodeDecodeError:
            encoded = b64encode(body).decode()
    return HeldMessage(id, session, agent, subject, reason, preview(start), size, text, encoded)


def listing(tx: Transaction, *, settled: bool, limit: int) -> list[Incident]:
    """Newest first."""
    return [load(tx, id) for (id,) in tx.run("incidents", everything=int(settled), limit=limit)]


def preview(body: bytes | None) -> str:
    return printable((body or b"").decode(errors="replace"))


def _notice(incident: Incident, agent: str, cause: Envelope) -> Outgoing:
    subject = f"{INCIDENT_SUBJECT}.{incident.kind}"
    body = msgspec.json.encode(incident)
    envelope = identity.task(
        subject, body, "application/json", round(incident.opened, 6), by_content=False
    )
    envelope.chain = msgspec.structs.replace(envelope.chain, notice=True)
    envelope.source = "/fiamme"
    return Outgoing(subject, headers.render(envelope), body, agent=agent, session=envelope.session)
