"""Taking messages into the ledger. Once one is here, whole, the broker can be acknowledged."""

import json
from collections.abc import Callable, Collection
from typing import NamedTuple

from msgspec import Struct

from fiamme.bus.ledger.database import Later, Row
from fiamme.bus.ledger.transaction import Transaction, within_budget
from fiamme.protocols.calendar.durations import format_rate
from fiamme.protocols.calendar.units import Rate
from fiamme.protocols.lifecycle import State
from fiamme.protocols.text import printable
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.fingerprints import fingerprint
from fiamme.protocols.wire.notices import DuplicateNotice
from fiamme.protocols.wire.verdicts import Verdict, blocking_verdict

from . import duplicates, incidents, sessions, verdicts, work
from .events import DuplicateStopped, wake
from .incidents import Case, Problem
from .work import Claim


class Subscription(Struct, frozen=True, cache_hash=True):
    """What all the messages from one consumer have in common."""

    agent: str
    rule: str
    retention: float


class InboundMessage(Struct, gc=False):
    subscription: Subscription
    handler: str
    envelope: Envelope
    headers: bytes
    body: bytes
    position: int
    """When the broker stored it, in nanoseconds. A redelivery has the same; a copy does not."""
    wanted: bool = True
    """This worker claims the message at once. Otherwise any worker may."""
    serial: str | None = None
    rate: Rate | None = None
    observing: bool = False
    head_start: float = 0.0


class _Known(NamedTuple):
    seq: int
    session: str
    state: str
    position: int
    latest: float
    finished: float | None
    trace: str | None


class _Surroundings(NamedTuple):
    """What decides the state in which messages are admitted. It is all read in one round trip."""

    verdicts: Callable[[], dict[str, Verdict]]
    early_requests: Callable[[], dict[str, set[str]]]
    horizons: dict[Subscription, Later]
    taken_serials: Later


def receive(tx: Transaction, batches: list[list[InboundMessage]]) -> list[list[Claim]]:
    """For each batch, the claims that this worker should run."""
    claims: list[list[Claim]] = [[] for _ in batches]
    waiting = [(mine, a) for mine, batch in zip(claims, batches, strict=True) for a in batch]
    while waiting:
        # A copy waits for a later round, where it finds its original in the ledger.
        firsts: dict[tuple[str, str], tuple[list[Claim], InboundMessage]] = {}
        copies = []
        for entry in waiting:
            key = entry[1].envelope.id, entry[1].subscription.agent
            if key in firsts:
                copies.append(entry)
            else:
                firsts[key] = entry
        inbounds = [inbound for _, inbound in firsts.values()]
        tx.lock("serial", *[inbound.serial for inbound in inbounds if inbound.serial])
        # Pruning deletes a row and raises the horizon at once, so the rows are read first.
        known_rows = tx.send("known_messages", list(firsts))
        surroundings = _look_around(tx, inbounds)
        for id, agent, *known in known_rows():
            if not _replaces(tx, firsts[id, agent][1], _Known(*known)):
                del firsts[id, agent]
        if firsts:
            _admit(tx, list(firsts.values()), surroundings)
        waiting = copies
    return claims


def _replaces(tx: Transaction, inbound: InboundMessage, known: _Known) -> bool:
    """Whether a message with a known id is new work. If it is a duplicate, that is recorded."""
    envelope, subscription = inbound.envelope, inbound.subscription
    if inbound.position == known.position:
        return False
    if known.finished is not None and envelope.time > known.latest:
        by_key = envelope.key is not None and envelope.period_ends is None
        published = min(envelope.time, inbound.position / 1e9)  # one clock may be wrong
        if known.state == State.SKIPPED or (
            by_key and published > known.finished + subscription.retention
        ):
            forget(tx, [(known.seq,)])
            return True
    if known.finished is None:
        tx.expect(1, "note_copy_in_work", seq=known.seq, time=envelope.time)
    else:
        tx.expect(1, "note_copy_in_inbox", seq=known.seq, time=envelope.time, now=tx.now)
    trace = known.trace or known.session
    copy = DuplicateNotice(
        id=envelope.id,
        session=known.session,
        subject=envelope.subject,
        rule=subscription.rule,
        source=envelope.sender,
        time=envelope.time,
        parent=envelope.parent,
        parent_session=envelope.session if envelope.parent else None,
        reply=envelope.reply,
        traceparent=envelope.traceparent,
        original_traceparent=envelope.traceparent
        if envelope.trace_id == trace
        else headers.stand_in(trace),
    )
    token = f"{inbound.position} {envelope.id} {subscription.agent}"
    duplicates.record(tx, token, DuplicateStopped("inbox", copy, subscription.agent))
    return False


def forget(tx: Transaction, numbers: list[Row]) -> None:
    for query in (
        "delete_inbox",
        "delete_steps",
        "delete_events",
        "delete_waits",
        "delete_unkeyed_effects",
    ):
        tx.batch(query, numbers)


def _look_around(tx: Transaction, inbounds: list[InboundMessage]) -> _Surroundings:
    envelopes = [inbound.envelope for inbound in inbounds]
    tx.reserve(len(inbounds))
    return _Surroundings(
        sessions.start_refresh(tx, envelopes, fresh=True),
        duplicates.early_requests(tx, envelopes),
        {
            subscription: tx.send("horizon", agent=subscription.agent, rule=subscription.rule)
            for subscription in {inbound.subscription for inbound in inbounds}
        },
        tx.send("taken_serials", list({(i.serial,) for i in inbounds if i.serial})),
    )


def _admit(
    tx: Transaction, entries: list[tuple[list[Claim], InboundMessage]], found: _Surroundings
) -> None:
    in_force, asked = found.verdicts(), found.early_requests()
    horizons = {key: max(rows(), default=(0.0,))[0] for key, rows in found.horizons.items()}
    taken = {serial for (serial,) in found.taken_serials()}
    rows, stopped = [], []
    for seq, (mine, inbound) in zip(tx.allocate(len(entries)), entries, strict=True):
        e, subscription, serial = inbound.envelope, inbound.subscription, inbound.serial
        due = e.due if e.due and e.due > tx.now else None
        if due:  # it joins its key's queue when it is due
            serial, inbound.wanted = None, False
        verdict = blocking_verdict(in_force, e) if in_force else None
        problem = _stale(inbound) if e.time <= horizons[subscription] else None
        if inbound.rate and not (verdict or problem):
            problem = _too_fast(tx, inbound, inbound.rate)
        if problem or (verdict and verdict.final):
            state, serial = State.READY, serial if problem else None  # a held one keeps its place
            stopped.append((seq, inbound, problem or verdict))
        elif serial in taken:
            state = State.BLOCKED
        elif inbound.wanted:
            state = State.CLAIMED
            mine.append(
                Claim(seq, 1, subscription.agent, e, inbound.headers, inbound.body, 0, 0, serial)
            )
        else:
            state = State.READY
            wake(tx)
        if serial:
            taken.add(serial)
        trace, reply = e.trace_id, e.reply
        if e.id in asked:
            reply = " ".join(asked[e.id] | {reply} if reply else asked[e.id])
        rows.append((
            seq, subscription.agent, e.id, e.session, e.chain.started, e.parent, e.subject,
            e.sender, inbound.handler, subscription.rule, e.chain.hop,
            printable(e.key) if e.key else None,
            int(e.named or e.reply is not None), None if trace == e.session else trace, e.time,
            max(e.time, e.period_ends or 0.0), inbound.position, str(state), serial, reply,
            inbound.headers, inbound.body, e.tenant, due,
        ))  # fmt: skip
    work.admit(tx, rows)
    if stopped:
        loaded = work.load_all(tx, [(seq,) for seq, _, _ in stopped])
        causes = [(row, i.envelope, why) for row, (_, i, why) in zip(loaded, stopped, strict=True)]
        incidents.hold(tx, [Case(r, e, why) for r, e, why in causes if isinstance(why, Problem)])
        verdicts.enforce(tx, [(r, e, why) for r, e, why in causes if isinstance(why, Verdict)])


def _stale(inbound: InboundMessage) -> Problem:
    reason = (
        f"its time, {headers.format_time(inbound.envelope.time)}, lies before what the inbox has "
        "forgotten, so it may have been handled already; resume it only if it was not"
    )
    return Problem("stale", ("stale", inbound.subscription.agent), reason)


def _too_fast(tx: Transaction, inbound: InboundMessage, rate: Rate) -> Problem | None:
    """A message counts at the time the broker stored it, so a backlog is not a burst."""
    agent, subject, time = (
        inbound.subscription.agent,
        inbound.envelope.subject,
        inbound.position / 1e9,
    )
    where = {"agent": agent, "subject": fingerprint(subject)}
    tx.lock("rate", f"{agent} {subject}")
    if tx.value("admitted", **where, time=time) < rate.count:
        tx.run("insert_admission", **where, expires=time + rate.per)
        return None
    allowed = format_rate(Rate(rate.count * 2, rate.per))
    setting = f'[subjects.{json.dumps(subject, ensure_ascii=False)}] hold_above = "{allowed}"'
    reason = f"messages on {subject} come faster than {format_rate(rate)} (hold_above)"
    problem = Problem(
        "budget", ("rate", subject), reason, {"rule": "hold_above", "setting": setting}
    )
    if inbound.observing:
        incidents.open_incident(tx, problem, agent, inbound.envelope, state="observed")
        return None
    return problem


def take_due(tx: Transaction, agent: str, handler: str, count: int, size: int) -> list[Claim]:
    """Claim messages that wait in the ledger: retries, resumed ones, a dead worker's."""
    sizes = tx.run("due_work", agent=agent, handler=handler, now=tx.now, limit=count)
    claims = work.claim(tx, within_budget(sizes, size))
    sessions.refresh_at_commit(tx, [claim.envelope for claim in claims])
    return claims


def reroute(
    tx: Transaction, agent: str, patterns: Collection[str], route: Callable[[str], str | None]
) -> set[str]:
    """Give messages whose pattern is gone to the one that `route` names for their subject.

    Returns the patterns that still have messages.
    """
    orphans = set()
    for (pattern,) in tx.run("waiting_handlers", agent=agent):
        if pattern in patterns:
            continue
        for (subject,) in tx.run("waiting_subjects", agent=agent, handler=pattern):
            if new := route(subject):
                tx.run("reroute_work", agent=agent, handler=pattern, subject=subject, new=new)
                wake(tx)
            else:
                orphans.add(pattern)
    return orphans
