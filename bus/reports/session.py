"""One session: what `fiamme trace` shows. Times are seconds since 1970."""

from typing import Literal

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import decisions, incidents
from fiamme.bus.store.incidents import Incident
from fiamme.bus.store.waits import Wait, open_waits
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.settings.model import Settings
from fiamme.protocols.wire import headers, terms

from .messages import TracedMessage, read_messages
from .state import Pending, State, session_states
from .subscribers import Subscribers, recorded_subscribers


class Duplicates(msgspec.Struct):
    """How many each layer stopped."""

    broker: int = 0
    inbox: int = 0


class Budget(msgspec.Struct):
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
    waiting_for: list[Pending] = []
    waits: list[Wait] = []
    subject: str | None
    key: str | None
    tenant: str | None = None
    started: float | None
    finished: float | None
    trace_id: str
    trace_url: str | None
    intent: str | None
    corrected_intent: str | None = None
    verdict: VerdictReport | None = None
    budget: Budget
    """What the session has used in all."""
    since_resume: Budget | None = None
    """After a resume, only this counts against the limits. Its `hops` is not known."""
    limits: LoopLimits
    """The lowest of its handlers' limits, or of the held ones', in this process's settings."""
    drift: float | None
    """The latest score. None: not measured."""
    duplicates: Duplicates
    incidents: list[Incident] = []
    messages: list[TracedMessage]
    """A flat list in depth-first order, so that a long chain does not become deeply nested JSON."""


def session_report(
    tx: Transaction, session: str, settings: Settings, subscribers: Subscribers | None = None
) -> SessionReport:
    """`session` is a whole id. A session that this ledger does not know has no messages."""
    messages, trace_id = read_messages(tx, session)
    subscribers = subscribers or recorded_subscribers(tx, settings.rules)
    state = session_states(tx, [session], subscribers).get(session)
    report = summary(session, messages, trace_id, settings, state.waiting_for if state else [])
    report.intent, used = usage(tx, session)
    report.budget = msgspec.structs.replace(used, hops=report.budget.hops)
    for subject, block in tx.run("report_first_headers", session=session):
        envelope = headers.read(subject, block)
        report.intent = report.intent or envelope.intent
        if envelope.budget:
            report.limits = terms.within(report.limits, envelope.budget)
    report.tenant = tx.value("tenant_of_session", session=session)
    for count, reentries, tokens, cost in tx.run("report_since_resume", session=session):
        report.since_resume = Budget(count, max(reentries, 0), 0, tokens, cost)
    report.incidents = session_incidents(tx, session)
    report.waits = open_waits(tx, session)
    if state:
        report.state, report.finished = state.state, state.finished
        if verdict := state.verdict:
            reason = verdict.reason or None
            report.verdict = VerdictReport(verdict.state, reason, verdict.incident, verdict.time)
            report.corrected_intent = verdict.intent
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
    session: str,
    messages: list[TracedMessage],
    trace_id: str | None,
    settings: Settings,
    waiting_for: list[Pending],
) -> SessionReport:
    """The part of a report that needs no ledger. Such a session still waits in the broker."""
    _name_subscribers(messages, waiting_for)
    first = messages[0] if messages else None
    trace_id, address = trace_id or session, settings.telemetry.trace_url
    scores = [
        (event.time, event.detail["score"])
        for message in messages
        for event in message.events
        if event.kind == "drift" and event.detail.get("score") is not None
    ]
    copies = [copies for message in messages for copies in message.duplicates]
    return SessionReport(
        session=session,
        state="waiting",
        waiting_for=waiting_for,
        subject=first.subject if first else None,
        key=first.key if first else None,
        started=min((m.time for m in messages), default=None),
        finished=None,
        trace_id=trace_id,
        trace_url=address.replace("{trace_id}", trace_id) if address else None,
        intent=None,
        budget=Budget(hops=max((m.hop for m in messages if m.agent), default=0)),
        limits=_limits(messages, settings),
        drift=max(scores)[1] if scores else None,
        duplicates=Duplicates(
            broker=sum(each.count for each in copies if each.layer == "broker"),
            inbox=sum(each.count for each in copies if each.layer == "inbox"),
        ),
        messages=messages,
    )


def _name_subscribers(messages: list[TracedMessage], waiting_for: list[Pending]) -> None:
    agents: dict[str, list[str]] = {}
    for pending in waiting_for:
        if pending.cause == "broker" and pending.agent:
            agents.setdefault(pending.subject, []).append(pending.agent)
    for message in messages:
        if message.state == "sent" and message.subject in agents:
            message.reason = f"waits in the broker for {', '.join(agents[message.subject])}"


def _limits(messages: list[TracedMessage], settings: Settings) -> LoopLimits:
    """Each handler has its own limits, and checks them against the whole session's usage."""
    counted = [m for m in messages if m.state == "held"] or [m for m in messages if m.agent]
    handlers = dict.fromkeys((m.agent or "", m.subject) for m in counted or messages)
    every = [settings.loop_limits(*handler) for handler in handlers] or [settings.loops]
    lowest = {
        name: min((v for limits in every if (v := getattr(limits, name)) is not None), default=None)
        for name in LoopLimits.__struct_fields__
        if name.startswith("max_")
    }
    return msgspec.structs.replace(every[0], **lowest)
