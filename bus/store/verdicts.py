"""Holding, resuming, ending and cancelling a whole session, here and in every other ledger."""

from typing import Any

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.loops.budgets import Breach
from fiamme.protocols.text import printable
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.outgoing import verdict_notice
from fiamme.protocols.wire.verdicts import State, Verdict, next_generation, obstacle

from . import incidents, sessions
from . import work as moves
from .incidents import Problem
from .work import Claim, Work

SHOWN_REPEATS = 8
SHOWN_LAPS = 12
MOST_SPARED = 100


def current(tx: Transaction, scope: str) -> Verdict | None:
    return sessions.verdicts_on(tx, [scope]).get(scope)


def pronounce(
    tx: Transaction, scope: str, session: str, state: State, begun: float, **details: Any
) -> Verdict:
    previous = current(tx, scope)
    if previous and previous.intent and begun <= previous.time:
        details["intent"] = details.get("intent") or previous.intent
    verdict = Verdict(
        scope=scope,
        session=session,
        state=state,
        generation=next_generation(previous, state),
        time=max(tx.now, begun),
        **details,
    )
    tx.outgoing.append(verdict_notice(verdict))
    obey(tx, verdict)
    return verdict


def obey(tx: Transaction, verdict: Verdict) -> None:
    """Safe to repeat, and in any order."""
    if not verdict.supersedes(current(tx, verdict.scope)):
        return
    text = msgspec.json.encode(verdict).decode()
    session, state = verdict.session, verdict.state
    tx.run(
        "write_verdict",
        scope=verdict.scope,
        session=session,
        state=state,
        time=verdict.time,
        verdict=text,
    )
    tx.news.append(verdict)
    if state == "held":
        return
    if state == "resumed":
        tx.run("rebase_session", session=session)
    open_incidents = tx.run("incidents_of_session", session=session)
    if verdict.final:
        _skip_waiting(tx, verdict)
    for id, whole_session in open_incidents:
        if verdict.scope != session:
            continue
        if state == "cancelled":
            if not tx.value("held_count", id=id):
                tx.run("close_incident", id=id, state=state, now=tx.now)
        elif whole_session and (state == "resumed" or tx.value("held_count", id=id)):
            incidents.release(tx, id)


def _skip_waiting(tx: Transaction, verdict: Verdict) -> None:
    """An ending leaves held messages to a person. A cancel is that person's word."""
    for seq, subject, block, state in tx.run("idle_work_of_session", session=verdict.session):
        if (state == "ready" or verdict.state == "cancelled") and obstacle(
            [verdict], headers.read(subject, block)
        ):
            moves.skip(tx, moves.load(tx, seq), why_skipped(verdict), whole_session=True)


def why_skipped(verdict: Verdict) -> str:
    what = "session" if verdict.scope == verdict.session else "sub-task"
    return f"{what} {verdict.state}: {verdict.reason}".removesuffix(": ")


def end(tx: Transaction, envelope: Envelope, reason: str) -> None:
    """A handler's `end_session`. In a sub-task it ends only that."""
    scope = envelope.chain.scopes[-1] if envelope.chain.scopes else envelope.session
    previous, spared = current(tx, scope), (envelope.id,)
    if previous and previous.covers(envelope):
        if previous.state == "cancelled":
            return
        spared = (*previous.spared[-MOST_SPARED:], envelope.id)  # type: ignore[assignment]
    begun = envelope.chain.started
    pronounce(tx, scope, envelope.session, "ended", begun, reason=reason, spared=spared)


def enforce(tx: Transaction, work: Work, envelope: Envelope, verdict: Verdict) -> None:
    """Skip or hold a message that `verdict` stands in the way of."""
    if verdict.final:
        moves.skip(tx, work, why_skipped(verdict), whole_session=True)
        return
    problem = _session_problem(verdict.kind or "loop", envelope, verdict.reason, {})
    incident = incidents.open_incident(tx, problem, work.agent, envelope, known_as=verdict.incident)
    incidents.hold(tx, work, incident, verdict.reason)


class Stop(msgspec.Struct, frozen=True):
    """A worker's finding that a session has gone too far."""

    breach: Breach
    cycle: str
    lap: int
    generation: int
    """The resume that the finding took into account."""
    evidence: dict[str, Any] = {}


def stop(
    tx: Transaction, work: Work, claim: Claim, heard: list[Verdict], found: Stop | None
) -> str:
    """Settle a message that a worker would not run. The ledger has the last word on why."""
    envelope = claim.envelope
    for verdict in heard:
        obey(tx, verdict)
    verdicts = sessions.refresh(tx, [envelope], fresh=False)
    latest = verdicts.get(envelope.session)
    blocking = sessions.obstacle_among(verdicts, envelope)
    if not blocking and found and found.generation == (latest.generation if latest else 0):
        problem = _breach_problem(tx, claim, found)
        if latest and latest.final and latest.covers(envelope):
            # What an ending spared is held alone: holding the session would undo the ending.
            problem = msgspec.structs.replace(problem, whole_session=False)
            incident = incidents.open_incident(tx, problem, work.agent, envelope)
            incidents.hold(tx, work, incident, problem.reason)
            return "held"
        blocking = pronounce(
            tx,
            envelope.session,
            envelope.session,
            "held",
            envelope.chain.started,
            reason=printable(problem.reason),
            kind=problem.kind,
            incident=incidents.open_incident(tx, problem, work.agent, envelope),
        )
    if not blocking:
        moves.postpone(tx, work, 0)
        return "postponed"
    enforce(tx, work, envelope, blocking)
    return "skipped" if blocking.final else "held"


def observe(tx: Transaction, claim: Claim, found: Stop) -> None:
    """Report, once for a session, what would have stopped it."""
    if not incidents.is_observed(tx, ("session", claim.envelope.session)):
        problem = _breach_problem(tx, claim, found)
        id = incidents.open_incident(tx, problem, claim.agent, claim.envelope, state="observed")
        moves.event(tx, claim.seq, "observed", incident=id, reason=problem.reason)


def _session_problem(
    kind: Any, envelope: Envelope, reason: str, evidence: dict[str, Any]
) -> Problem:
    return Problem(kind, ("session", envelope.session), reason, evidence, whole_session=True)


def _breach_problem(tx: Transaction, claim: Claim, found: Stop) -> Problem:
    breach, envelope = found.breach, claim.envelope
    evidence: dict[str, Any] = {"rule": breach.rule, "setting": breach.setting, **found.evidence}
    reason = breach.reason
    if found.cycle:
        reason = f"{found.cycle}: {reason}"
        evidence |= {"cycle": found.cycle, "growth": _growth(tx, envelope.session, found.lap)}
        evidence["repeated"] = _latest_messages(tx, claim, max(breach.repeats, found.lap) + 1)
    return _session_problem(breach.kind, envelope, reason, evidence)


def _growth(tx: Transaction, session: str, lap: int) -> list[int]:
    """Handlings in each of the latest laps."""
    laps: dict[int, int] = {}
    for hop, count in tx.run("messages_by_hop", session=session):
        laps[hop // lap] = laps.get(hop // lap, 0) + count
    return list(laps.values())[-SHOWN_LAPS:]


def _latest_messages(tx: Transaction, claim: Claim, count: int) -> list[dict[str, str]]:
    envelope = claim.envelope
    rows = [(envelope.parent, envelope.sender, envelope.subject, claim.body[:160])]
    while rows[-1][0] and len(rows) < min(count, SHOWN_REPEATS):
        found = tx.run("ancestor", id=rows[-1][0])
        if not found:
            break
        rows += found
    return [
        {"from": source, "subject": subject, "preview": incidents.preview(body)}
        for _, source, subject, body in reversed(rows)
    ]
