"""Holding messages that cannot go on, until a person decides."""

import os
import re
from base64 import b64encode
from typing import Any, Literal, NamedTuple

import msgspec

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Event, Transaction
from fiamme.protocols.lifecycle import IncidentKind
from fiamme.protocols.text import printable
from fiamme.protocols.wire import headers, identity
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.fingerprints import fingerprint
from fiamme.protocols.wire.notices import INCIDENT_SUBJECT, Answer
from fiamme.protocols.wire.outgoing import Outgoing

from . import journal, outbox, work
from .events import MessagesLeft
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
    """The payload's first 1,000 bytes, and "…" if it has more."""
    size: int
    """The payload's, in bytes."""
    payload: str | None = None
    """All of it, up to 8 MiB, if the incident was asked for by an id."""
    payload_base64: str | None = None
    """In place of `payload`, if that is not UTF-8."""
    tenant: str | None = None
    key: str | None = None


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
    tenant: str | None = None
    """That of the message which opened it. Later messages may have others."""


class IncidentOpened(Event, frozen=True):
    incident: Incident
    trace_id: str
    """The trace of the message that caused it."""


class Problem(msgspec.Struct, frozen=True):
    kind: IncidentKind
    signature: tuple[str, ...]
    """Messages with the same signature share one incident."""
    reason: str
    evidence: dict[str, Any] = {}
    whole_session: bool = False


class Case(NamedTuple):
    """A message that has a problem."""

    row: Work
    envelope: Envelope
    problem: Problem
    failed: bool = False
    known_as: str | None = None


def open_incident(
    tx: Transaction,
    problem: Problem,
    agent: str,
    envelope: Envelope | None,
    *,
    state: Literal["open", "observed"] = "open",
    known_as: str | None = None,
) -> str:
    """The id of the open incident for this problem. A new one is announced.

    `known_as` is the id that another ledger gave it, and that ledger has announced it. A run of
    `once` has no envelope, and no broker to announce anything on.
    """
    tx.lock("incident", fingerprint(state, *problem.signature))
    if existing := find_open(tx, problem.signature, state):
        return existing
    id = known_as or os.urandom(16).hex()
    tx.run(
        "insert_incident",
        id=id,
        signature=fingerprint(state, *problem.signature),
        kind=problem.kind,
        state=state,
        whole_session=int(problem.whole_session),
        session=envelope.session if envelope else None,
        agent=agent,
        subject=envelope.subject if envelope else None,
        tenant=envelope.tenant if envelope else None,
        reason=printable(problem.reason),
        evidence=msgspec.json.encode(problem.evidence).decode(),
        now=tx.now,
    )
    if envelope and not known_as:
        incident = load(tx, id)
        tx.events.append(IncidentOpened(incident, envelope.trace_id))
        if not envelope.chain.notice:
            outbox.add(tx, _notice(incident, agent, envelope))
    return id


def find_open(tx: Transaction, signature: tuple[str, ...], state: str = "open") -> str | None:
    """The incident is locked, so it stays open until the transaction ends."""
    id: str | None = tx.value("open_incident_with", signature=fingerprint(state, *signature))
    return id


def lock(tx: Transaction, id: str) -> None:
    """No message joins the incident, and nobody else closes it, until the transaction ends."""
    tx.send("lock_incident", id=id)


def close(tx: Transaction, id: str, state: Literal["resumed", "cancelled"]) -> None:
    tx.run("close_incident", id=id, state=state, now=tx.now)


def hold(tx: Transaction, cases: list[Case]) -> None:
    """Put each message in the incident for its problem."""
    ids: dict[tuple[str, ...], str] = {}
    holds, expiries, patient = [], {}, set()
    for row, envelope, problem, failed, known_as in cases:
        if problem.signature not in ids:
            ids[problem.signature] = open_incident(
                tx, problem, row.agent, envelope, known_as=known_as
            )
        holds.append(work.Hold(row, ids[problem.signature], printable(problem.reason), failed))
        if until := problem.evidence.get("until"):
            expiries[ids[problem.signature]] = until
            if envelope.chain.scopes:  # its caller waits for a sub-task that will resume by itself
                patient.add(row.seq)
    for id, until in expiries.items():
        tx.run("set_incident_expiry", id=id, expires=until)
    callers: dict[tuple[str, str], list[str]] = {}
    for held in work.hold(tx, holds):
        if held.work.reply and held.work.seq not in patient:
            callers.setdefault((held.incident, held.reason), []).append(held.work.reply)
    for (incident, reason), tokens in callers.items():
        answer_held(tx, " ".join(tokens), incident, reason)


def answer_held(tx: Transaction, tokens: str | None, incident: str, reason: str) -> None:
    if tokens:
        _, kind, _, whole_session, *_ = tx.run("incident", id=incident)[0]
        outbox.answer(
            tx, tokens, Answer("held", reason.encode(), None, kind, incident, bool(whole_session))
        )


def release(tx: Transaction, incident: str) -> None:
    close(tx, incident, "resumed")  # first, as it waits for a message that is joining
    for _, kind, state, *_ in tx.run("incident", id=incident):
        if state == "resumed":
            resume_batch(tx, incident, kind)


def resume_batch(tx: Transaction, incident: str, kind: str) -> bool:
    """The oldest messages go first. True if there may be more."""
    numbers = tx.run("next_held", id=incident, limit=work.BATCH)
    journal.mark_resumed(tx, numbers, kind)
    work.resume(tx, numbers)
    if more := len(numbers) == work.BATCH:
        tx.events.append(MessagesLeft())
    return more


def load(tx: Transaction, id: str, *, payloads: bool = False) -> Incident:
    [row] = tx.run("incident", id=id)
    _, kind, state, whole_session, session, agent, subject, reason, evidence, opened, closed = row[
        :-1
    ]
    shown = tx.run("held_messages", id=id, after=-1, limit=SHOWN_MESSAGES, offset=0)
    evidence = msgspec.json.decode(evidence)
    if closed is None and evidence.get("rule") in ("max_cost", "max_tokens"):
        reason = _with_total(tx, session, reason, evidence)
    return Incident(
        id=id,
        kind=kind,
        state=state,
        whole_session=bool(whole_session),
        session=session,
        agent=agent,
        subject=subject,
        reason=reason,
        evidence=evidence,
        opened=opened,
        closed=closed,
        tenant=row[-1],
        held=tx.value("held_count", id=id),
        messages=tuple(
            held_message(tx, row, whole=payloads and row[-1] <= LARGEST_PAYLOAD) for row in shown
        ),
    )


def _with_total(tx: Transaction, session: str, reason: str, evidence: dict[str, Any]) -> str:
    """Steps that were under way when a budget was reached report their spending later."""
    usage = max(tx.batch("session_usage", [(session,)]), key=lambda row: row[1], default=None)
    if usage is None:
        return reason
    total = evidence["total"] = usage[5 if evidence["rule"] == "max_cost" else 4]
    evidence["bound"] = (
        "the limit, plus what steps spend beyond their reserve= or, without one, beyond the most "
        "that a step had reported when they began"
    )
    shown = f"{total:g}" if evidence["rule"] == "max_cost" else f"{total} tokens"
    return reason if re.search(rf" {shown}\b(?!\.)", reason) else f"{reason}; {shown} in all by now"


def held_message(tx: Transaction, row: Row, *, whole: bool) -> HeldMessage:
    """`row` comes from the query `held_messages`."""
    seq, id, session, agent, subject, reason, tenant, key, start, size = row
    text = encoded = None
    shown = preview(start)
    if size > len(start or b""):
        shown = shown.rstrip("\ufffd…") + "…"
    if whole:
        body: bytes = tx.value("held_body", seq=seq)
        try:
            text = body.decode()
        except UnicodeDecodeError:
            encoded = b64encode(body).decode()
    return HeldMessage(id, session, agent, subject, reason, shown, size, text, encoded, tenant, key)


def listing(tx: Transaction, *, closed: bool, limit: int) -> list[Incident]:
    """Newest first."""
    return [load(tx, id) for (id,) in tx.run("incidents", everything=int(closed), limit=limit)]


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
