"""A session's state. Every report, and the end of `bus.stream`, takes it from here."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.sessions import verdicts_on
from fiamme.bus.store.settling import INCIDENT_CANCELLED
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.verdicts import Verdict, blocking_verdict

from .calls import open_calls
from .subscribers import Subscribers

State = Literal["waiting", "running", "parked", "held", "done", "ended", "cancelled", "skipped"]
Cause = Literal["broker", "outbox", "delay", "retry", "serial", "queue"]

SENDING_SECONDS = 1.0
"""An outbox row outlasts its sending by a moment."""


class Pending(msgspec.Struct):
    """Messages that wait for the same thing. `due` is the earliest, for a delay or a retry."""

    cause: Cause
    subject: str
    agent: str | None
    count: int = 0
    due: float | None = None


class SessionState(msgspec.Struct):
    state: State
    started: float | None
    finished: float | None
    waiting_for: list[Pending]
    verdict: Verdict | None
    """Unless a reused key has started the session anew since."""
    messages: int


class _Row(NamedTuple):
    id: str
    agent: str
    subject: str
    source: str
    time: float
    state: str
    reason: str | None
    parent: str | None
    due: float
    fence: int
    waits: int
    """1 if it, or the leader of its debounced batch, is parked in a wait or a sleep."""
    finished: float | None = None
    sent: str | None = None


class _Unsent(NamedTuple):
    envelope: Envelope
    due: float
    owner: str | None


@dataclass
class _Session:
    id: str
    rows: list[_Row] = field(default_factory=list)
    published: dict[str, tuple[str, float]] = field(default_factory=dict)
    """The subject and time of each message that went, or will go, through the broker."""
    unsent: dict[str, _Unsent] = field(default_factory=dict)
    verdict: Verdict | None = None


def session_states(
    tx: Transaction, ids: Collection[str], subscribers: Subscribers
) -> dict[str, SessionState]:
    """Sessions that this ledger does not know are left out."""
    return {
        id: _state(session, _grouped(_pending(session, subscribers, tx.now)))
        for id, session in _read(tx, ids).items()
        if session.rows or session.verdict
    }


def _read(tx: Transaction, ids: Collection[str]) -> dict[str, _Session]:
    sessions, batch = {id: _Session(id) for id in ids}, [(id,) for id in ids]
    for id, *columns in tx.batch("state_unfinished", batch) + tx.batch("state_finished", batch):
        session, row = sessions[id], _Row(*columns)
        session.rows.append(row)
        if row.source != "schedule":
            session.published[row.id] = row.subject, row.time
        for child, subject in msgspec.json.decode(row.sent or "[]"):
            session.published.setdefault(child, (subject, row.finished or row.time))
    for calls in open_calls(tx, list(sessions)):
        for child in calls.ids:
            sessions[calls.session].published.setdefault(child, (calls.subject, calls.time))
    unarrived = [(id,) for id, s in sessions.items() if s.published.keys() - {r.id for r in s.rows}]
    for id, child in tx.batch("state_dropped", unarrived):
        sessions[id].published.pop(child, None)
    for id, subject, block, due, owner in tx.batch("state_unsent", unarrived):
        envelope = headers.read(subject, block)
        sessions[id].unsent[envelope.id] = _Unsent(envelope, due, owner)
    for id, verdict in verdicts_on(tx, ids).items():
        if (tx.value("session_start", session=id) or 0.0) <= verdict.time:
            sessions[id].verdict = verdict
    return sessions


def _pending(session: _Session, subscribers: Subscribers, now: float) -> Iterator[Pending]:
    for row in session.rows:
        if row.state == "blocked" and row.waits:
            continue
        if row.state in ("ready", "blocked") and row.due > now and not row.fence:
            yield Pending("delay", row.subject, None, due=row.due)
        elif row.state == "blocked":
            yield Pending("serial", row.subject, row.agent)
        elif row.state == "ready" and row.due > now:
            yield Pending("retry", row.subject, row.agent, due=row.due)
        elif row.state == "ready" or (row.state == "parked" and row.due <= now):
            yield Pending("queue", row.subject, row.agent)
    received = {(row.id, row.agent) for row in session.rows}
    arrived = {id for id, _ in received}
    verdicts = {session.verdict.scope: session.verdict} if session.verdict else {}
    for id, (subject, time) in session.published.items():
        unsent = None if id in arrived else session.unsent.get(id)
        if unsent is None or (unsent.owner and unsent.due > now - SENDING_SECONDS):
            for agent in subscribers.of(subject, unsent.due if unsent else time, now):
                if (id, agent) not in received:
                    yield Pending("broker", subject, agent)
        elif (verdict := blocking_verdict(verdicts, unsent.envelope)) and verdict.final:
            continue  # it will be skipped
        elif unsent.due > now:
            yield Pending("delay", subject, None, due=unsent.due)
        else:
            yield Pending("outbox", subject, None)


def _grouped(pending: Iterator[Pending]) -> list[Pending]:
    groups: dict[tuple[str, str, str | None], Pending] = {}
    for each in pending:
        group = groups.setdefault((each.cause, each.subject, each.agent), each)
        group.count += 1
        group.due = each.due and min(each.due, group.due or each.due)
    return list(groups.values())


def _state(session: _Session, pending: list[Pending]) -> SessionState:
    rows, verdict = session.rows, session.verdict
    decided, parked = verdict.state if verdict else None, _parked(rows)
    state: State
    if decided in ("cancelled", "held"):
        state = decided
    elif any(r.state in ("claimed", "parked") and (r.id, r.agent) not in parked for r in rows):
        state = "running"
    elif any(row.state == "held" for row in rows):
        state = "held"
    elif pending:
        state = "waiting"
    elif parked:
        state = "parked"
    elif decided == "ended":
        state = "ended"
    elif _has_cancelled(session):
        state = "cancelled"
    elif rows and all(row.state == "skipped" for row in rows):
        state = "skipped"
    else:
        state = "done" if rows else "waiting"
    finished = None
    if state in ("done", "ended", "cancelled", "skipped"):
        times = [row.finished for row in rows if row.finished]
        finished = max([*times, verdict.time] if verdict and verdict.final else times)
        pending = []
    started = min((row.time for row in rows), default=None)
    return SessionState(state, started, finished, pending, verdict, len(rows))


def _parked(rows: list[_Row]) -> set[tuple[str, str]]:
    """The id and agent of each parked handler, and of the callers that wait for it."""
    unfinished = {(row.id, row.agent): row for row in rows if row.finished is None}
    found: set[tuple[str, str]] = set()
    stack = [row for row in rows if row.waits]
    while stack:
        row = stack.pop()
        found.add((row.id, row.agent))
        if (caller := unfinished.pop((row.parent or "", row.source), None)) is not None:
            stack.append(caller)
    return found


def _has_cancelled(session: _Session) -> bool:
    """Whether a person cancelled one of its messages. A reused key's earlier run does not count."""
    begun = max((row.time for row in session.rows if row.id == session.id), default=0.0)
    return any(
        row.state == "skipped"
        and (row.reason or "").endswith(INCIDENT_CANCELLED)
        and (row.id == session.id or (row.finished or 0.0) >= begun)
        for row in session.rows
    )
