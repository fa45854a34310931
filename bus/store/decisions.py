"""A person's decision to resume or cancel an incident or a session. Both are safe to repeat.

Each moves one batch of a large incident's messages, and leaves the rest to `settling`.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.errors import UsageError
from fiamme.protocols.wire.fingerprints import fingerprint
from fiamme.protocols.wire.outgoing import freed_notice

from . import effects, incidents, journal, outbox, sessions, settling, stalls, verdicts, waits
from .effects import EffectId
from .incidents import Incident


class Target(NamedTuple):
    kind: Literal["incident", "session"]
    id: str


def check_prefix(text: str) -> str:
    prefix = text.strip().lower() if isinstance(text, str) else ""
    if not re.fullmatch("[0-9a-f]{1,32}", prefix):
        raise UsageError(
            f"{text!r:.60} is not an id; give its hex digits, or the first few of them"
        )
    return prefix


def find(tx: Transaction, prefix: str) -> Target | None:
    bounds = {"prefix": prefix, "beyond": prefix + "g"}
    found = [Target("incident", id) for (id,) in tx.run("incidents_like", **bounds)]
    found += [Target("session", id) for (id,) in tx.run("sessions_like", **bounds)]
    if len(found) > 1:
        some = ", ".join(f"{target.kind} {target.id}" for target in found[:3])
        raise UsageError(f"{prefix} matches more than one id ({some}); give more of it")
    return found[0] if found else None


def resume(
    tx: Transaction,
    target: Target,
    happened: bool | None,
    intent: str | None,
    forget: Sequence[str] = (),
) -> list[Incident]:
    """Returns the incidents concerned, as they were before."""
    concerned = _concerned(tx, target)
    still_open = [incident for incident in concerned if incident.closed is None]
    doubts = [incident for incident in still_open if incident.kind == "in_doubt"]
    if still_open and happened is not None and len(doubts) != 1:
        raise UsageError(
            "--happened and --not-happened settle one in_doubt incident; "
            "name one, or resume without them"
        )
    if still_open and intent and not any(incident.whole_session for incident in still_open):
        raise UsageError("only a held session takes a corrected intent; resume without it")
    if doubts and happened is None:
        raise UsageError(
            f"nobody knows whether this effect happened ({doubts[0].reason}); find out, then "
            f"run `fiamme resume {doubts[0].id[:12]}` with --happened or --not-happened"
        )
    if forget and still_open:
        held = [seq for each in still_open for (seq,) in tx.run("held_work", id=each.id)]
        journal.forget_steps(tx, held, forget)
    for incident in doubts:
        effect = EffectId(**incident.evidence["effect"])
        effects.end(tx, effect, None, "done" if happened else "not_done")
        _record_settlement(tx, incident, effect, bool(happened))
    for incident in still_open:
        if question := incident.evidence.get("question"):
            waits.discard_answer(tx, incident.id, question)
        if incident.whole_session and incident.state == "open" and incident.session:
            _resume_session(tx, incident.session, intent)
        elif incident.evidence.get("rule") in ("max_tokens", "max_cost"):  # after an ending
            tx.run("rebase_session", session=incident.session)
        elif incident.evidence.get("rule") == "tenant_max_cost":
            tx.run("rebase_tenant", **{k: incident.evidence[k] for k in ("tenant", "period")})
        elif incident.evidence.get("rule") == "hold_above" and incident.subject:
            tx.run("forget_admissions", subject=fingerprint(incident.subject))
        incidents.release(tx, incident.id)
    if target.kind == "session":
        _resume_session(tx, target.id, intent)
    return concerned


def _record_settlement(
    tx: Transaction, incident: Incident, effect: EffectId, happened: bool
) -> None:
    held = [seq for (seq,) in tx.run("held_work", id=incident.id)]
    journal.add_event(tx, held, "settled", name=effect.name, happened=happened)
    evidence = msgspec.json.encode(incident.evidence | {"happened": happened}).decode()
    tx.run("set_evidence", id=incident.id, evidence=evidence)


def _resume_session(tx: Transaction, session: str, intent: str | None) -> None:
    verdict = verdicts.current(tx, session)
    if verdict and verdict.state == "held":
        verdicts.issue(tx, session, session, "resumed", verdict.time, intent=intent)


def cancel(tx: Transaction, target: Target) -> list[Incident]:
    """Returns the incidents concerned, as they were before."""
    concerned = _concerned(tx, target)
    if target.kind == "session":
        _cancel_session(tx, target.id)
        stalls.end_finished(tx)
        return concerned
    [incident] = concerned
    if incident.closed is None:
        if incident.whole_session and incident.session:
            _cancel_session(tx, incident.session)
        incidents.close(tx, incident.id, "cancelled")
        settling.settle(tx, incident.id)
    return concerned


def _cancel_session(tx: Transaction, session: str) -> None:
    tx.run("drop_refused", session=session)  # the broker might never take these
    begun = tx.value("session_start", session=session) or 0.0
    verdict = verdicts.current(tx, session)
    if verdict and verdict.state == "cancelled" and begun <= verdict.time:
        return
    verdicts.issue(tx, session, session, "cancelled", begun)
    if not tx.run("finished_handlings", id=session):
        # The session's first message may still wait in the broker. Its id is the session's id.
        outbox.add(tx, freed_notice(session))


def _concerned(tx: Transaction, target: Target) -> list[Incident]:
    """They are locked, and so is a session that the decision is about."""
    if target.kind == "incident":
        ids = [target.id]
        sessions.lock(tx, *[session for (session,) in tx.run("session_held_by", id=target.id)])
    else:
        sessions.lock(tx, target.id)
        ids = [id for id, _ in tx.run("incidents_of_session", session=target.id)]
    for id in ids:
        incidents.lock(tx, id)
    return [incidents.load(tx, id) for id in ids]
