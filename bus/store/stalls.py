"""Work that is not moving, and the `unattended` and `overdue` incidents that report it.

Such an incident holds nothing. It opens with its first stall, and closes when its last one ends.
A stall outlasts an incident that a person dismisses, so it is never announced twice.
"""

from typing import Literal

from msgspec import Struct, structs

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.text import printable
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.fingerprints import fingerprint

from . import clock, incidents, journal
from .incidents import Problem
from .work import Claim

Cause = Literal[
    "unheard_call", "unheard_message", "no_handler", "retries", "overrun", "long_wait", "overdue"
]

BATCH = 500
_LOCK = "stalls", "all"  # no stall may join an incident that is being closed


class Stall(Struct, frozen=True, kw_only=True):
    cause: Cause
    agent: str
    item: str
    """Names what waits, among the agent's stalls of this cause."""
    topic: str
    """A subject or a pattern. Stalls with one cause, agent and topic share an incident."""
    reason: str
    session: str | None
    subject: str
    headers: bytes
    """With `subject`: the message that the incident names."""
    handling: int | None = None
    """The stall shows in this message's trace. Without an `owner`, it ends with this message."""
    owner: str | None = None
    """The stall ends with this worker."""

    @classmethod
    def of(cls, claim: Claim, cause: Cause, topic: str, reason: str, *names: str) -> "Stall":
        """`names` tell apart the stalls that one message has for one cause."""
        return cls(
            cause=cause,
            agent=claim.agent,
            item=fingerprint(claim.envelope.id, *names),
            topic=topic,
            reason=reason,
            session=claim.envelope.session,
            subject=claim.envelope.subject,
            headers=claim.headers,
            handling=claim.seq,
        )

    @property
    def key(self) -> Row:
        return self.cause, self.agent, self.item


def expect(tx: Transaction, stall: Stall, after: float, since: float | None = None) -> None:
    """Have the stall announced unless it ends first. Repeating this does not move its time."""
    since = tx.now if since is None else since
    fields = structs.asdict(stall) | {"reason": printable(stall.reason)}
    tx.run("insert_stall", **fields, since=since, due=since + after)


def report(tx: Transaction, stall: Stall) -> None:
    """Announce a stall now, unless it has been announced."""
    expect(tx, stall, 0.0)
    announce(tx, stall.key)


def announce(tx: Transaction, key: Row) -> None:
    cause, agent, item = key
    tx.lock(*_LOCK)
    where = {"cause": cause, "agent": agent, "item": item}
    for topic, reason, subject, block, handling in tx.run("unannounced_stall", **where):
        kind: Literal["overdue", "unattended"] = "overdue" if cause == "overdue" else "unattended"
        problem = Problem(kind, (cause, agent, topic), reason, {"cause": cause})
        envelope = headers.read(subject, block)
        if cause == "unheard_call":
            envelope.subject = topic
        id = incidents.open_incident(tx, problem, agent, envelope, state="observed")
        tx.run("mark_stall_announced", **where, incident=id)
        if handling is not None:
            journal.add_event(tx, [handling], kind, incident=id, reason=reason)


def end(tx: Transaction, keys: list[Row]) -> None:
    """The work has moved. Close each incident that has no stall left."""
    if keys:
        tx.lock(*_LOCK)
    for id in {id for (id,) in tx.batch("delete_stalls", keys) if id}:
        if not remain_in(tx, id):
            incidents.close(tx, id, "resumed")


def remain_in(tx: Transaction, incident: str) -> bool:
    return bool(tx.run("incident_has_stalls", id=incident))


def end_unheard(tx: Transaction, subject: str) -> None:
    """An agent has subscribed to the subject."""
    end(tx, tx.run("unheard_stalls", subject=subject))


def end_session(tx: Transaction, session: str) -> None:
    """The session is cancelled. A thread of it that still runs stays reported."""
    end(tx, tx.run("stalls_of_session", session=session))


def keep_only(tx: Transaction, cause: Cause, agent: str, topics: set[str]) -> None:
    rows = tx.run("stalls_with_cause", cause=cause, agent=agent)
    end(tx, [(cause, agent, item) for item, topic in rows if topic not in topics])


def unheard_subjects(tx: Transaction) -> list[str]:
    return [subject for (subject,) in tx.run("unheard_subjects")]


def need_review(tx: Transaction) -> bool:
    return bool(tx.run("ended_stalls", limit=1) or tx.run("due_stalls", now=tx.now, limit=1))


def end_finished(tx: Transaction) -> bool:
    """End the stalls whose message or worker is gone. False if there may be more of them."""
    ended = tx.run("ended_stalls", limit=BATCH)
    end(tx, ended)
    return len(ended) < BATCH


def review(tx: Transaction) -> bool:
    """End and announce a batch of stalls. True if there may be more."""
    if not end_finished(tx):
        return True
    due = [] if clock.read(tx).jumped else tx.run("due_stalls", now=tx.now, limit=BATCH)
    for key in due:
        announce(tx, key)
    return len(due) == BATCH


def next_due(tx: Transaction) -> float | None:
    """The seconds until a stall of a message in this ledger is announced."""
    due: float | None = tx.value("next_stall")
    return None if due is None else due - tx.now


def exist(tx: Transaction) -> bool:
    return bool(tx.run("any_stall"))


def problems(tx: Transaction) -> list[str]:
    """The open incidents of stalls, and the overdue ticks that no worker has announced."""
    found = [
        f"{agent}: {reason} ({kind} incident {id[:12]})"
        for id, kind, agent, reason in tx.run("open_stall_incidents", limit=BATCH)
    ]
    ticks = tx.run("unannounced_overdue", now=tx.now)
    return found + [f"{agent}: {reason} (overdue)" for agent, reason in ticks]
