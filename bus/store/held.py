"""An incident's messages one by one: listing them, and resuming or cancelling a single one."""

from typing import Literal

import msgspec

from fiamme.bus.ledger.transaction import Transaction, within_budget
from fiamme.protocols.errors import UsageError

from . import incidents, journal, work
from .incidents import HeldMessage, Incident
from .settling import INCIDENT_CANCELLED

Action = Literal["resumed", "cancelled"]

PAGE_MESSAGES = 500
PAGE_BYTES = 16 << 20


class Decided(msgspec.Struct):
    """What became of one message."""

    id: str
    state: str
    """Its state before the decision. Only a `held` one was changed."""
    others: int = 0
    """How many messages of its debounced batch were resumed with it."""


def page_after(tx: Transaction, incident: str, after: int) -> list[tuple[int, HeldMessage]]:
    """The next messages with their numbers and whole payloads. Large ones make a shorter page."""
    rows = tx.run("held_messages", id=incident, after=after, limit=PAGE_MESSAGES, offset=0)
    fitting = len(within_budget([(row[0], row[-1]) for row in rows], PAGE_BYTES)) if rows else 0
    return [(row[0], incidents.held_message(tx, row, whole=True)) for row in rows[:fitting]]


def one(tx: Transaction, incident: str, prefix: str) -> HeldMessage:
    """With its whole payload."""
    id, numbers = _find(tx, incident, prefix)
    if not numbers:
        raise UsageError(f"incident {incident[:12]} no longer holds message {id[:12]}")
    [row] = tx.run("held_messages", id=incident, after=numbers[0] - 1, limit=1, offset=0)
    return incidents.held_message(tx, row, whole=True)


def decide(tx: Transaction, incident: Incident, prefix: str, action: Action) -> Decided:
    """The caller has locked the incident. It closes with its last message."""
    id, numbers = _find(tx, incident.id, prefix)
    if incident.closed is not None:
        return Decided(id, incident.state)
    if not numbers:
        return Decided(id, _state_of(tx, id, incident))
    rows, others = work.load_all(tx, [(seq,) for seq in numbers]), 0
    if action == "cancelled":
        reason = f"this message of {incident.kind} incident {incident.id[:12]} {INCIDENT_CANCELLED}"
        work.skip_all(tx, [work.Skip(row, reason) for row in rows])
    elif obstacle := resumes_whole(incident):
        raise UsageError(f"{obstacle}; resume the whole incident, or cancel this message")
    else:
        batch = {(seq,) for seq in numbers}
        batch |= {tuple(mate) for seq in numbers for mate in tx.run("held_in_batch", seq=seq)}
        journal.mark_resumed(tx, sorted(batch), incident.kind)
        work.resume(tx, sorted(batch))
        others = len(batch) - len(numbers)
    if not (incident.whole_session or tx.value("held_count", id=incident.id)):
        incidents.close(tx, incident.id, action)
    return Decided(id, "held", others)


def resumes_whole(incident: Incident) -> str | None:
    """Why one of its messages cannot go on alone, if that is so."""
    if incident.whole_session:
        return "its whole session is held"
    if incident.kind == "in_doubt":
        return "its messages wait for one effect to be settled"
    if "question" in incident.evidence:
        return "its messages share one invalid answer"
    if incident.evidence.get("rule", "hold_above") != "hold_above":
        return "the limit that holds it would hold it again"
    return None


def _find(tx: Transaction, incident: str, prefix: str) -> tuple[str, list[int]]:
    """The message's id, and a number for each of its recipients that the incident holds."""
    bounds = {"prefix": prefix, "beyond": prefix + "g"}
    rows = tx.run("held_like", id=incident, **bounds)
    ids = {id for id, _ in rows} or {row[0] for row in tx.run("message_states", **bounds)}
    if len(ids) > 1:
        raise UsageError(f"more than one message starts with {prefix}; give more of its id")
    if not ids:
        raise UsageError(
            f"no message starts with {prefix}; "
            f"`fiamme incidents {incident[:12]} --messages` lists the held ones"
        )
    return ids.pop(), [seq for _, seq in rows]


def _state_of(tx: Transaction, id: str, incident: Incident) -> str:
    rows = tx.run("message_states", prefix=id, beyond=id + "g")
    *_, state = min(rows, key=lambda row: row[1] != incident.agent)
    words = {"claimed": "running", "held": "held in another incident"}
    return words.get(state, state if state in ("done", "skipped") else "waiting")
