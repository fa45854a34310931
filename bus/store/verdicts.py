"""Holding, resuming, ending and cancelling a whole session, here and in every other ledger."""

from typing import Any, NamedTuple

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.lifecycle import IncidentKind, Outcome, State
from fiamme.protocols.loops.budgets import Breach
from fiamme.protocols.text import printable
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.outgoing import verdict_notice
from fiamme.protocols.wire.verdicts import Verdict, VerdictState, blocking_verdict, next_generation

from . import incidents, journal, outbox, sessions, stalls, work
from .events import MessagesLeft, VerdictRead
from .incidents import Case, Problem
from .work import Claim, Work

SHOWN_REPEATS = 8
SHOWN_LAPS = 12
MOST_SPARED = 100


def current(tx: Transaction, scope: str) -> Verdict | None:
    return sessions.verdicts_on(tx, [scope]).get(scope)


def issue(
    tx: Transaction, scope: str, session: str, state: VerdictState, begun: float, **details: Any
) -> Verdict:
    verdict = _announce(tx, scope, session, state, begun, **details)
    apply(tx, verdict)
    return verdict


def cancel_sub_tasks(tx: Transaction, calls: dict[str, str], caller: Envelope, reason: str) -> None:
    """`calls` has each one's scope, by id. One that has just finished keeps what it published."""
    done = {id for (id,) in tx.batch("done_messages", [(id,) for id in calls])}
    scopes = [scope for id, scope in calls.items() if id not in done]
    session, begun = caller.session, caller.chain.started
    issued = [_announce(tx, scope, session, "cancelled", begun, reason=reason) for scope in scopes]
    _skip_waiting(tx, session, [verdict for verdict in issued if _write(tx, verdict)])


def _announce(
    tx: Transaction, scope: str, session: str, state: VerdictState, begun: float, **details: Any
) -> Verdict:
    sessions.lock(tx, session)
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
    outbox.add(tx, verdict_notice(verdict))
    return verdict


def _write(tx: Transaction, verdict: Verdict) -> bool:
    sessions.lock(tx, verdict.session)
    if not verdict.supersedes(current(tx, verdict.scope)):
        return False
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
    tx.events.append(VerdictRead(verdict))
    return True


def apply(tx: Transaction, verdict: Verdict) -> None:
    """Verdicts may be applied more than once, and in any order."""
    session, state = verdict.session, verdict.state
    if not _write(tx, verdict) or state == "held":
        return
    if state == "resumed":
        tx.run("rebase_session", session=session)
    open_incidents = tx.run("incidents_of_session", session=session)
    if state == "cancelled" and verdict.scope == session:
        for id, _ in open_incidents:
            _cancel_if_large(tx, id, verdict)
    if verdict.final:
        _skip_waiting(tx, session, [verdict])
    if state == "cancelled" and verdict.scope == session:
        stalls.end_session(tx, session)
    for id, whole_session in open_incidents:
        if verdict.scope != session:
            continue
        if state == "cancelled":
            if not (tx.value("held_count", id=id) or stalls.remain_in(tx, id)):
                incidents.close(tx, id, state)
        elif whole_session and (state == "resumed" or tx.value("held_count", id=id)):
            incidents.release(tx, id)


def _cancel_if_large(tx: Transaction, incident: str, verdict: Verdict) -> None:
    """Leave the messages to `settling`, if they are many and the verdict covers them all."""
    if tx.value("held_count", id=incident) > work.BATCH:
        incidents.lock(tx, incident)
        if not tx.run("held_beyond", id=incident, session=verdict.session, time=verdict.time):
            incidents.close(tx, incident, "cancelled")
            tx.events.append(MessagesLeft())


def _skip_waiting(tx: Transaction, session: str, final: list[Verdict]) -> None:
    """`end_session` skips ready and blocked messages; `cancel` also skips held ones."""
    by_scope, reasons = {verdict.scope: verdict for verdict in final}, {}
    for seq, subject, block, state in tx.run("idle_work_of_session", session=session):
        verdict = blocking_verdict(by_scope, headers.read(subject, block))
        if verdict and (state != State.HELD or verdict.state == "cancelled"):
            reasons[seq] = why_skipped(verdict)
    rows = work.load_all(tx, [(seq,) for seq in reasons])
    work.skip_all(tx, [work.Skip(row, reasons[row.seq], whole_session=True) for row in rows])
    emptied = {row.incident for row in rows}
    for id in filter(None, emptied):
        incidents.lock(tx, id)
        if not (tx.value("held_count", id=id) or incidents.load(tx, id).whole_session):
            incidents.close(tx, id, "cancelled")


def why_skipped(verdict: Verdict) -> str:
    what = "session" if verdict.scope == verdict.session else "sub-task"
    return f"{what} {verdict.state}: {verdict.reason}".removesuffix(": ")


def end(tx: Transaction, envelope: Envelope, reason: str) -> None:
    """A handler's `end_session`. In a sub-task it ends only that."""
    scope = envelope.chain.scopes[-1] if envelope.chain.scopes else envelope.session
    sessions.lock(tx, envelope.session)
    previous, spared = current(tx, scope), (envelope.id,)
    if previous and previous.covers(envelope):
        if previous.state == "cancelled":
            return
        spared = (*previous.spared[-MOST_SPARED:], envelope.id)  # type: ignore[assignment]
    begun = envelope.chain.started
    issue(tx, scope, envelope.session, "ended", begun, reason=reason, spared=spared)


def enforce(tx: Transaction, blocked: list[tuple[Work, Envelope, Verdict]]) -> dict[int, Outcome]:
    """Skip or hold each message, which its verdict blocks. Gives the outcomes by number."""
    skips, cases = [], []
    for row, envelope, verdict in blocked:
        if verdict.final:
            skips.append(work.Skip(row, why_skipped(verdict), whole_session=True))
        else:
            problem = _session_problem(verdict.kind or "loop", envelope, verdict.reason, {})
            cases.append(Case(row, envelope, problem, known_as=verdict.incident))
    work.skip_all(tx, skips)
    incidents.hold(tx, cases)
    return {row.seq: Outcome.SKIPPED if v.final else Outcome.HELD for row, _, v in blocked}


def hold_unless_cancelled(tx: Transaction, cases: list[Case]) -> dict[int, Outcome]:
    """A cancelled session or sub-task opens no incident, unless a person must settle an effect."""
    sessions.lock(tx, *[case.envelope.session for case in cases])
    scopes = {s for case in cases for s in (case.envelope.session, *case.envelope.chain.scopes)}
    in_force, cancelled, held = sessions.verdicts_on(tx, scopes), [], []
    for case in cases:
        verdict = blocking_verdict(in_force, case.envelope)
        if verdict and verdict.state == "cancelled" and case.problem.kind != "in_doubt":
            cancelled.append((case.row, case.envelope, verdict))
        else:
            held.append(case)
    incidents.hold(tx, held)
    return {case.row.seq: Outcome.HELD for case in held} | enforce(tx, cancelled)


class Stop(msgspec.Struct, frozen=True):
    """A worker's finding that a session has gone too far."""

    breach: Breach
    cycle: str
    lap: int
    generation: int
    """The resume that the finding took into account."""
    evidence: dict[str, Any] = {}


class Stopped(NamedTuple):
    """The arguments of `stop`."""

    row: Work
    claim: Claim
    heard: list[Verdict]
    found: Stop | None


def stop_all(tx: Transaction, messages: list[Stopped]) -> dict[int, Outcome]:
    """Like `stop`. Once a session's first message has had its turn, the others share statements."""
    outcomes: dict[int, Outcome] = {}
    sessions.lock(tx, *[each.claim.envelope.session for each in messages])
    turns: set[tuple[str, bytes]] = set()
    later = []
    for each in messages:
        if (turn := (each.claim.envelope.session, msgspec.json.encode(each.heard))) in turns:
            later.append(each)
        else:
            turns.add(turn)
            outcomes[each.row.seq] = stop(tx, *each)
    in_force = sessions.refresh(tx, [each.claim.envelope for each in later], fresh=False)
    blocked = [
        (each.row, each.claim.envelope, verdict)
        for each in later
        if (verdict := blocking_verdict(in_force, each.claim.envelope))
    ]
    outcomes |= enforce(tx, blocked)
    return outcomes | {e.row.seq: stop(tx, *e) for e in later if e.row.seq not in outcomes}


def stop(
    tx: Transaction, row: Work, claim: Claim, heard: list[Verdict], found: Stop | None
) -> Outcome:
    """Hold or skip a message that a worker would not run, if the ledger's verdicts agree."""
    envelope = claim.envelope
    sessions.lock(tx, envelope.session)
    for verdict in heard:
        apply(tx, verdict)
    verdicts = sessions.refresh(tx, [envelope], fresh=False)
    latest = verdicts.get(envelope.session)
    blocking = blocking_verdict(verdicts, envelope)
    if not blocking and found and found.generation == (latest.generation if latest else 0):
        problem = _breach_problem(tx, claim, found)
        if latest and latest.final and latest.covers(envelope):
            # Hold this message alone, because holding the session would undo its ending.
            alone = msgspec.structs.replace(problem, whole_session=False)
            incidents.hold(tx, [Case(row, envelope, alone)])
            return Outcome.HELD
        blocking = issue(
            tx,
            envelope.session,
            envelope.session,
            "held",
            envelope.chain.started,
            reason=printable(problem.reason),
            kind=problem.kind,
            incident=incidents.open_incident(tx, problem, row.agent, envelope),
        )
    if not blocking:
        work.postpone(tx, row, 0)
        return Outcome.POSTPONED
    return enforce(tx, [(row, envelope, blocking)])[row.seq]


def observe(tx: Transaction, claim: Claim, found: Stop) -> None:
    """Report, once for a session, what would have stopped it."""
    sessions.lock(tx, claim.envelope.session)
    if not incidents.find_open(tx, ("session", claim.envelope.session), "observed"):
        problem = _breach_problem(tx, claim, found)
        id = incidents.open_incident(tx, problem, claim.agent, claim.envelope, state="observed")
        journal.add_event(tx, [claim.seq], "observed", incident=id, reason=problem.reason)


def _session_problem(
    kind: IncidentKind, envelope: Envelope, reason: str, evidence: dict[str, Any]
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
    """How many messages were handled in each of the latest laps."""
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
