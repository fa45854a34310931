"""Taking messages into the ledger. Once one is here, whole, the broker can be acknowledged."""

import json
from typing import NamedTuple

from msgspec import Struct

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction, within_budget
from fiamme.protocols.calendar.durations import format_rate
from fiamme.protocols.calendar.units import Rate
from fiamme.protocols.text import printable
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.fingerprints import fingerprint
from fiamme.protocols.wire.notices import DuplicateNotice

from . import duplicates, incidents, sessions, verdicts
from . import work as moves
from .duplicates import Duplicate
from .incidents import Problem
from .work import Claim


class Source(Struct, frozen=True, cache_hash=True):
    """What all the messages from one consumer have in common."""

    agent: str
    rule: str
    retention: float


class Arrival(Struct, gc=False):
    source: Source
    handler: str
    envelope: Envelope
    headers: bytes
    body: bytes
    position: int
    """When the broker stored it, in nanoseconds: the same for a redelivery, not for a copy."""
    wanted: bool = True
    """Whether this worker will run it now, or leaves it for whichever has room."""
    serial: str | None = None
    rate: Rate | None = None
    observing: bool = False


class _Known(NamedTuple):
    seq: int
    session: str
    state: str
    position: int
    latest: float
    finished: float | None
    trace: str | None


def claim(tx: Transaction, batches: list[list[Arrival]]) -> list[list[Claim]]:
    """For each batch, the claims that this worker should run."""
    claims: list[list[Claim]] = [[] for _ in batches]
    waiting = [(mine, a) for mine, batch in zip(claims, batches, strict=True) for a in batch]
    while waiting:
        # A copy waits for a later round, where it finds its original in the ledger.
        firsts: dict[tuple[str, str], tuple[list[Claim], Arrival]] = {}
        copies = []
        for entry in waiting:
            key = entry[1].envelope.id, entry[1].source.agent
            if key in firsts:
                copies.append(entry)
            else:
                firsts[key] = entry
        for id, agent, *known in tx.batch("known_messages", list(firsts)):
            if not _replaces(tx, firsts[id, agent][1], _Known(*known)):
                del firsts[id, agent]
        if firsts:
            _admit(tx, list(firsts.values()))
        waiting = copies
    return claims


def _replaces(tx: Transaction, arrival: Arrival, known: _Known) -> bool:
    """Whether a message with a known id is new work. If it is a duplicate, that is recorded."""
    envelope, source = arrival.envelope, arrival.source
    if arrival.position == known.position:
        return False
    if known.finished is not None and envelope.time > known.latest:
        by_key = envelope.key is not None and envelope.period_ends is None
        if known.state == "skipped" or (
            by_key and envelope.time > known.finished + source.retention
        ):
            forget(tx, [(known.seq,)])
            return True
    if known.finished is None:
        tx.run("note_copy_in_work", seq=known.seq, time=envelope.time)
    else:
        tx.run("note_copy_in_inbox", seq=known.seq, time=envelope.time, now=tx.now)
    trace = known.trace or known.session
    copy = DuplicateNotice(
        id=envelope.id,
        session=known.session,
        subject=envelope.subject,
        rule=source.rule,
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
    token = f"{arrival.position} {envelope.id} {source.agent}"
    duplicates.record(tx, token, Duplicate("inbox", copy, source.agent))
    return False


def forget(tx: Transaction, handlings: list[Row]) -> None:
    for query in ("delete_inbox", "delete_steps", "delete_events", "delete_unkeyed_effects"):
        tx.batch(query, handlings)


def _admit(tx: Transaction, entries: list[tuple[list[Claim], Arrival]]) -> None:
    envelopes = [arrival.envelope for _, arrival in entries]
    in_force = sessions.refresh(tx, envelopes, fresh=True)
    asked = duplicates.early_requests(tx, envelopes)
    horizons = {
        source: tx.value("horizon", agent=source.agent, rule=source.rule) or 0.0
        for source in {arrival.source for _, arrival in entries}
    }
    serials = {(arrival.serial,) for _, arrival in entries if arrival.serial}
    taken = {serial for (serial,) in tx.batch("taken_serials", list(serials))}
    rows, stopped = [], []
    for seq, (mine, arrival) in zip(tx.allocate(len(entries)), entries, strict=True):
        e, source, serial = arrival.envelope, arrival.source, arrival.serial
        verdict = sessions.obstacle_among(in_force, e)
        problem = _stale(arrival) if e.time <= horizons[source] else None
        if arrival.rate and not (verdict or problem):
            problem = _too_fast(tx, arrival, arrival.rate)
        if problem or (verdict and verdict.final):
            state, serial = "ready", None
            stopped.append((seq, arrival, problem or verdict))
        elif serial in taken:
            state = "blocked"
        elif arrival.wanted:
            state = "claimed"
            mine.append(Claim(seq, 1, source.agent, e, arrival.headers, arrival.body, 0, 0, serial))
        else:
            state, tx.wake = "ready", True
        if serial:
            taken.add(serial)
        trace, reply = e.trace_id, e.reply
        if e.id in asked:
            reply = " ".join(asked[e.id] | {reply} if reply else asked[e.id])
        rows.append((
            seq, source.agent, e.id, e.session, e.chain.started, e.parent, e.subject, e.sender,
            arrival.handler, source.rule, e.chain.hop, printable(e.key) if e.key else None,
            int(e.named or e.reply is not None), None if trace == e.session else trace, e.time,
            max(e.time, e.period_ends or 0.0), arrival.position, state, serial, reply,
            arrival.headers, arrival.body,
        ))  # fmt: skip
    tx.batch("insert_work", rows, owner=tx.owner, now=tx.now)
    for seq, arrival, cause in stopped:
        work = moves.load(tx, seq)
        if isinstance(cause, Problem):
            incident = incidents.open_incident(tx, cause, work.agent, arrival.envelope)
            incidents.hold(tx, work, incident, cause.reason)
        elif cause:
            verdicts.enforce(tx, work, arrival.envelope, cause)


def _stale(arrival: Arrival) -> Problem:
    reason = (
        f"its time, {headers.format_time(arrival.envelope.time)}, lies before what the inbox has "
        "forgotten, so it may have been handled already; resume it only if it was not"
    )
    return Problem("stale", ("stale", arrival.source.agent), reason)


def _too_fast(tx: Transaction, arrival: Arrival, rate: Rate) -> Problem | None:
    """Counted by when the broker stored them, so that working off a backlog is no burst."""
    agent, subject, time = arrival.source.agent, arrival.envelope.subject, arrival.position / 1e9
    where = {"agent": agent, "subject": fingerprint(subject)}
    if tx.value("admitted", **where, time=time) < rate.count:
        tx.run("admit", **where, expires=time + rate.per)
        return None
    allowed = format_rate(Rate(rate.count * 2, rate.per))
    setting = f'[subjects.{json.dumps(subject, ensure_ascii=False)}] hold_above = "{allowed}"'
    reason = f"messages on {subject} come faster than {format_rate(rate)} (hold_above)"
    problem = Problem(
        "budget", ("rate", subject), reason, {"rule": "hold_above", "setting": setting}
    )
    if arrival.observing:
        incidents.open_incident(tx, problem, agent, arrival.envelope, state="observed")
        return None
    return problem


def take_due(tx: Transaction, agent: str, handler: str, count: int, size: int) -> list[Claim]:
    """Claim messages that wait in the ledger: retries, resumed ones, a dead worker's."""
    sizes = tx.run("due_work", agent=agent, handler=handler, now=tx.now, limit=count)
    due = within_budget(sizes, size)
    rows = {row[0]: row[1:] for row in tx.batch("take_work", due, owner=tx.owner)}
    claims = []
    for (seq,) in due:
        fence, subject, block, body, failures, crashes, serial = rows[seq]
        envelope = headers.read(subject, block)
        claims.append(Claim(seq, fence, agent, envelope, block, body, failures, crashes, serial))
    sessions.refresh(tx, [claim.envelope for claim in claims], fresh=False)
    return claims


def give_back(tx: Transaction, claims: list[Claim]) -> None:
    """They keep their place in the queue, and it counts as no attempt."""
    tx.batch("give_back_work", [(claim.seq, claim.fence) for claim in claims], owner=tx.owner)
    tx.wake = True
