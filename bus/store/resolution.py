"""Applying a person's decision, and telling what it changed."""

from collections.abc import Sequence

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import decisions, held, incidents, verdicts
from fiamme.bus.store.decisions import Target
from fiamme.bus.store.held import Action, Decided
from fiamme.bus.store.incidents import Incident
from fiamme.protocols.errors import UsageError
from fiamme.protocols.wire.envelope import MAX_INTENT_BYTES, check_text


class Resolution(msgspec.Struct, kw_only=True):
    action: Action
    changed: bool
    session: str | None = None
    """Set if the id named a session, not an incident."""
    incidents: list[Incident]
    """The incidents as they were before the decision."""
    message: Decided | None = None
    """Set if the decision was about one message."""
    had_finished: bool = False
    """The cancelled session had been handled, and nothing of it was left in this ledger."""


def of_incidents(action: Action, before: list[Incident]) -> Resolution:
    changed = any(incident.closed is None for incident in before)
    return Resolution(action=action, changed=changed, incidents=before)


def resolve(
    tx: Transaction,
    target: Target,
    action: Action,
    *,
    message: str | None = None,
    happened: bool | None = None,
    intent: str | None = None,
    forget: Sequence[str] = (),
) -> Resolution:
    if intent is not None:
        check_text(intent, "intent", MAX_INTENT_BYTES)
    if message is not None:
        if target.kind != "incident" or happened is not None or intent or forget:
            raise UsageError("one message takes only its incident's id, and no other choice")
        incidents.lock(tx, target.id)
        incident = incidents.load(tx, target.id)
        decided = held.decide(tx, incident, decisions.check_prefix(message), action)
        changed = decided.state == "held"
        return Resolution(action=action, changed=changed, incidents=[incident], message=decided)
    before = verdicts.current(tx, target.id)
    had_finished = action == "cancelled" and bool(tx.run("session_is_over", session=target.id))
    if action == "resumed":
        resolution = of_incidents(action, decisions.resume(tx, target, happened, intent, forget))
    else:
        resolution = of_incidents(action, decisions.cancel(tx, target))
    if target.kind == "session":
        resolution.session, resolution.had_finished = target.id, had_finished
        resolution.changed |= verdicts.current(tx, target.id) != before
    return resolution
