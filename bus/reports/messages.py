"""The messages of one session, each with its history, in depth-first order."""

from collections import defaultdict
from typing import Any, Literal, NamedTuple

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.effects import SKIPPED_EVENT
from fiamme.bus.store.waits import FOREVER
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Envelope

from . import flow
from .calls import open_calls
from .outputs import Output, effects_of

PREVIEW_BYTES = 160

State = Literal[
    "done",
    "skipped",
    "running",
    "waiting",
    "delayed",
    "parked",
    "held",
    "unsent",
    "sent",
    "duplicate",
]
Layer = Literal["broker", "inbox"]

_SHOWN_AS: dict[str, State] = {"claimed": "running", "held": "held"}


class Step(msgspec.Struct):
    """A finished `ctx.step`."""

    name: str
    started: float
    finished: float


class Call(msgspec.Struct):
    """An answered `ctx.call`, or one answer of a `ctx.gather`. `id` is the sub-task's message."""

    name: str
    id: str
    started: float
    finished: float


class Event(msgspec.Struct):
    """The keys of `detail` depend on `kind`.

    failed: attempt, started, reason. postponed: seconds. timed_out: call, cancelled.
    held, observed, unattended and overdue: incident, reason.
    stalled: cycle. drift: score, action. pinned: reason, turn. takeover and resumed: none.
    effect_skipped: name, key. settled: name, happened.
    """

    kind: str
    time: float
    detail: dict[str, Any]


class Copies(msgspec.Struct):
    """Duplicates from one sender that one layer stopped."""

    layer: Layer
    sender: str
    count: int
    first: float
    last: float


class TracedMessage(msgspec.Struct, kw_only=True):
    """One message and one recipient, so a message that two agents got is there twice.

    A message with no `agent` is one of three things. It is in the outbox (`unsent`, `delayed`).
    It is a `duplicate` of a message in the session `duplicate_of`. Or it was `sent`, and has
    reached no agent of this ledger.
    """

    id: str
    parent: str | None
    depth: int = 0
    """Depth in the tree. The nearest earlier message of a smaller depth caused this one."""
    hop: int
    subject: str
    sender: str
    agent: str | None = None
    key: str | None = None
    preview: str | None = None
    state: State
    reason: str | None = None
    incident: str | None = None
    attempts: int = 0
    time: float
    started: float | None = None
    finished: float | None = None
    due: float | None = None
    duplicate_of: str | None = None
    duplicates: list[Copies] = []
    events: list[Event] = []
    steps: list[Step] = []
    calls: list[Call] = []
    effects: list[Output] = []


class _Sent(NamedTuple):
    cause: TracedMessage
    id: str
    subject: str
    time: float


def read_messages(tx: Transaction, session: str) -> tuple[list[TracedMessage], str | None]:
    """The messages, and their trace id if it differs from the session's id."""
    received: dict[int, TracedMessage] = {}
    published: list[_Sent] = []
    traces: dict[int, str] = {}
    for row in tx.run("report_finished", session=session):
        message = received[row[0]] = _from_row(row, row[10])
        message.started, message.finished, sent, traces[row[0]] = row[13:]
        for id, subject in msgspec.json.decode(sent or "[]"):
            published.append(_Sent(message, id, subject, message.finished or message.time))
    for row in tx.run("report_unfinished", session=session):
        due, incident, traces[row[0]] = row[13:]
        state = _SHOWN_AS.get(row[10], "delayed" if due > tx.now else "waiting")
        if row[10] == "parked" and due > tx.now:
            state = "parked"
        message = received[row[0]] = _from_row(row, state)
        message.attempts += message.state == "running"
        message.due, message.incident = (
            due if state in ("delayed", "parked") and due < FOREVER else None,
            incident,
        )
        if row[10] == "blocked":
            message.reason = "an earlier message has its serial key"
    for seq, reason in flow.reasons(tx, session).items():
        if seq in received:
            received[seq].reason = reason
    for calls in open_calls(tx, [session]):
        if caller := received.get(calls.caller):
            published += [_Sent(caller, id, calls.subject, calls.time) for id in calls.ids]
    _add_history(tx, session, received)
    messages = [received[seq] for seq in sorted(received)]
    messages += _not_received(tx, session, messages, published)
    _add_copies(tx, session, messages)
    return _in_tree_order(messages), traces[min(traces)] if traces else None


def from_envelope(envelope: Envelope, body: bytes, state: State) -> TracedMessage:
    return TracedMessage(
        id=envelope.id,
        parent=envelope.parent,
        hop=envelope.chain.hop,
        subject=envelope.subject,
        sender=envelope.sender,
        key=envelope.key,
        preview=preview_of(body),
        state=state,
        time=envelope.time,
    )


def preview_of(body: bytes | None) -> str:
    body = body or b""
    text = body[:PREVIEW_BYTES].decode(errors="replace")
    return text.rstrip("\ufffd") + "…" if len(body) >= PREVIEW_BYTES else text


def _from_row(row: tuple[Any, ...], state: State) -> TracedMessage:
    _, id, parent, subject, sender, agent, hop, key, time, body, _, reason, attempts = row[:13]
    return TracedMessage(
        id=id,
        parent=parent,
        hop=hop,
        subject=subject,
        sender=sender,
        agent=agent,
        key=key,
        preview=preview_of(body),
        state=state,
        reason=reason,
        attempts=attempts,
        time=time,
    )


def _add_history(tx: Transaction, session: str, received: dict[int, TracedMessage]) -> None:
    numbers = [(seq,) for seq in received]
    for seq, kind, name, started, finished in tx.batch("report_steps", numbers):
        if kind == "step":
            received[seq].steps.append(Step(name, started, finished))
        else:
            name, _, id = name.rpartition(" ")
            received[seq].calls.append(Call(name, id, started, finished))
    shown = set()
    for seq, effect in effects_of(tx, session):
        if seq in received:
            received[seq].effects.append(effect)
            shown.add((seq, effect.name, effect.key))
    for seq, kind, time, text in tx.batch("report_events", numbers):
        detail = msgspec.json.decode(text)
        if kind == SKIPPED_EVENT:  # each attempt records it, also for the message's own effect
            if (skipped := (seq, detail["name"], detail["key"])) in shown:
                continue
            shown.add(skipped)
        received[seq].events.append(Event(kind, time, detail))


def _not_received(
    tx: Transaction,
    session: str,
    received: list[TracedMessage],
    published: list[_Sent],
) -> list[TracedMessage]:
    """The messages that handlers published and that no agent of this ledger has received."""
    arrived = {(message.id, message.parent, message.sender) for message in received}
    found: dict[tuple[str, str | None, str], TracedMessage] = {}
    for cause, id, subject, time in published:
        if (id, cause.id, sender := cause.agent or "") not in arrived:
            found[id, cause.id, sender] = TracedMessage(
                id=id,
                parent=cause.id,
                hop=cause.hop + 1,
                subject=subject,
                sender=sender,
                state="sent",
                time=time,
            )
    unsent = tx.run("report_unsent", session=session) if found else ()
    for subject, block, body, due, refusal in unsent:
        envelope = headers.read(subject, block)
        if message := found.get((envelope.id, envelope.parent, envelope.sender)):
            message.key, message.preview, message.reason = envelope.key, preview_of(body), refusal
            message.state, message.due = ("delayed", due) if due > tx.now else ("unsent", None)
    return list(found.values())


def _add_copies(tx: Transaction, session: str, messages: list[TracedMessage]) -> None:
    """Show a copy where it was published if that was in this session, or else on its original."""
    stranded = {(m.id, m.parent, m.sender): m for m in messages if m.state == "sent"}
    by_agent = {(m.id, m.agent): m for m in messages}
    by_id = {m.id: m for m in reversed(messages)}
    for id, home, parent, _, agent, *tally in tx.run("report_copies", session=session):
        copies = Copies(*tally)
        original = by_agent.get((id, agent)) if agent else by_id.get(id)
        copy = stranded.get((id, parent, copies.sender))
        if copy and (home != session or copy is not original):
            copy.state, copy.duplicate_of = "duplicate", home
            copy.duplicates.append(copies)
        elif home == session and (original := original or by_id.get(id)):
            original.duplicates.append(copies)


def _in_tree_order(messages: list[TracedMessage]) -> list[TracedMessage]:
    """Depth first, and without recursion, since a chain can be any length."""
    by_sender = {(m.id, m.agent): index for index, m in enumerate(messages)}
    by_id = {m.id: index for index, m in reversed(list(enumerate(messages)))}
    children: defaultdict[int | None, list[int]] = defaultdict(list)
    for index, m in sorted(enumerate(messages), key=lambda entry: entry[1].time):
        cause = by_sender.get((m.parent, m.sender), by_id.get(m.parent)) if m.parent else None
        children[cause].append(index)
    ordered: dict[int, TracedMessage] = {}
    # A reused key can make a message its own ancestor, and so leave it without a root.
    for root in (*children[None], *range(len(messages))):
        stack = [(root, 0)]
        while stack:
            index, depth = stack.pop()
            if index not in ordered:
                ordered[index] = messages[index]
                messages[index].depth = depth
                stack += [(child, depth + 1) for child in reversed(children[index])]
    return list(ordered.values())
