"""One session: what `fiamme trace` shows. Times are seconds since 1970."""

from typing import Literal

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import decisions, incidents, verdicts
from fiamme.bus.store.incidents import Incident
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.settings.model import Settings
from fiamme.protocols.wire import headers

from .messages import TracedMessage, read_messages

State = Literal["waiting", "running", "held", "done", "ended", "cancelled"]


class Duplicates(msgspec.Struct):
    """How many each layer stopped."""

    broker: int = 0
    inbox: int = 0


class Budget(msgspec.Struct):
    """What the session has used in all. After a resume, its limits count afresh."""

    messages: int = 0
    reentries: int = 0
    hops: int = 0
    tokens: int = 0
    cost: float = 0.0


class VerdictReport(msgspec.Struct):
    state: Literal["held", "resumed", "ended", "cancelled"]
    reason: str | None
    incident: str | None
    time: float


class SessionReport(msgspec.Struct, kw_only=True):
    session: str
    state: State
    subject: str | None
    key: str | None
    started: float | None
    finished: float | None
    trace_id: str
    trace_url: str | None
    intent: str | None
    corrected_intent: str | None = None
    verdict: VerdictReport | None = None
    budget: Budget
    limits: LoopLimits
    """The limits for its first message, according to this process's settings."""
    drift: float | None
    """The latest score. None: not measured."""
    duplicates: Duplicates
    incidents: list[Incident] = []
    messages: list[TracedMessage]
    """A flat list in depth-first order, so that a long chain does not become deeply nested JSON."""


def session_report(tx: Transaction, session: str, settings: Settings) -> SessionReport:
    """`session` is a whole id. A session that this ledger does not know has no messages."""
    messages, trace_id = read_messages(tx, session)
    report = summary(session, messages, trace_id, settings)
    report.intent, used = usage(tx, session)
    report.budget = msgspec.structs.replace(used, hops=report.budget.hops)
    for subject, block in tx.run("report_first_headers", session=session):
        report.intent = report.intent or headers.read(subject, block).intent
    report.incidents = session_incidents(tx, session)
    verdict = verdicts.current(tx, session)
    # A reused key restarts the session, and an older verdict then no longer applies.
    if verdict and (tx.value("session_start", session=session) or 0.0) <= verdict.time:
        state = verdict.state
        reason = verdict.reason or None
        report.verdict = VerdictReport(state, reason, verdict.incident, verdict.time)
        report.corrected_intent = verdict.intent
        if state != "resumed":
            report.state = state
        if state == "held":
            report.finished = None
    return report


def usage(tx: Transaction, session: str) -> tuple[str | None, Budget]:
    """The session's intent, and all that it has used."""
    for intent, count, reentries, hops, tokens, cost in tx.run("report_usage", session=session):
        return intent, Budget(count, max(reentries, 0), hops, tokens, cost)
    return None, Budget()


def session_incidents(tx: Transaction, session: str) -> list[Incident]:
    ids = tx.run("report_session_incidents", session=session)
    return sorted((incidents.load(tx, id) for (id,) in ids), key=lambda found: found.opened)


def named_incidents(tx: Transaction, prefix: str) -> list[Incident]:
    """That incident, or that session's, newest first and with whole payloads."""
    if not (target := decisions.find(tx, prefix)):
        return []
    ids = [target.id]
    if target.kind == "session":
        ids = [id for (id,) in tx.run("report_session_incidents", session=target.id)]
    found = [incidents.load(tx, id, payloads=True) for id in ids]
    return sorted(found, key=lambda incident: -incident.opened)


def summary(
    session: str, messages: list[TracedMessage], trace_id: str | None, settings: Settings
) -> SessionReport:
    """The part of a report that follows from the messages alone."""
    first = messages[0] if messages else None
    state, trace_id, address = _state(messages), trace_id or session, settings.telemetry.trace_url
    scores = [
        (event.time, event.detail["score"])
        for message in messages
        for event in message.events
        if event.kind == "drift" and event.detail.get("score") is not None
    ]
    copies = [copies for message in messages for copies in message.duplicates]
    return SessionReport(
        session=session,
        state=state,
        subject=first.subject if first else None,
        key=first.key if first else None,
        started=min((m.time for m in messages), default=None),
        finished=max(m.finished or 0.0 for m in messages) if state == "done" else None,
        trace_id=trace_id,
        trace_url=address.replace("{trace_id}", trace_id) if address else None,
        intent=None,
        budget=Budget(hops=max((m.hop for m in messages if m.agent), default=0)),
        limits=settings.loop_limits(first.agent or "", first.subject) if first else settings.loops,
        drift=max(scores)[1] if scores else None,
        duplicates=Duplicates(
            broker=sum(each.count for each in copies if each.layer == "broker"),
            inbox=sum(each.count for each in copies if each.layer == "inbox"),
        ),
        messages=messages,
    )


def _state(messages: list[TracedMessage]) -> State:
    states = {message.state for message in messages}
    if "running" in states:
        return "running"
    if "held" in states:
        return "held"
    if states & {"waiting", "delayed", "unsent"} or not states & {"done", "skipped"}:
        return "waiting"
    return "done"
