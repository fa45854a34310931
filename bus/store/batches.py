"""`debounce`: the messages of a serial key that are handled as one.

The latest message leads the batch. The others stay blocked, and share its outcome.
"""

from itertools import takewhile
from typing import NamedTuple

import msgspec

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction, within_budget
from fiamme.protocols.lifecycle import State
from fiamme.protocols.replay import CALLS, EFFECT, describe
from fiamme.protocols.wire import headers

from . import incidents, journal, work
from .incidents import Case, Problem
from .work import Claim, Completion, Work

MOST_MESSAGES = 100
MOST_BYTES = 16 * 2**20
LONGEST_WAIT = 5
"""In multiples of the quiet time."""


class _Queued(NamedTuple):
    seq: int
    state: str
    handler: str
    batch: int | None
    admitted: float
    size: int
    position: int
    """When the broker stored it. Replicas may admit a burst in another order."""


def leaders(tx: Transaction, numbers: list[Row], quiet: float) -> list[Row]:
    """For messages that are due, those to claim in their place."""
    return [(leader,) for (seq,) in numbers if (leader := _leader(tx, seq, quiet))]


def _leader(tx: Transaction, seq: int, quiet: float) -> int | None:
    row = work.load(tx, seq)
    if row.serial is None:
        return seq
    tx.lock("serial", row.serial)
    queued = [_Queued(*each) for each in tx.run("messages_of_key", seq=seq, limit=MOST_MESSAGES)]
    due = next((each for each in queued if each.seq == seq), None)
    if due is None or (due.batch is None and row.fence):
        return seq  # it began before its handler had `debounce`
    if due.batch is None:
        later = (each for each in queued if each.seq > seq)
        joining = takewhile(lambda q: (q.state, q.handler) == (State.BLOCKED, due.handler), later)
        members = [due, *joining]
        starts = min(members[-1].admitted + quiet, due.admitted + LONGEST_WAIT * quiet)
        if starts > tx.now:
            tx.run("await_quiet", seq=seq, due=starts)
            return None
        fitting = within_budget([(member.seq, member.size) for member in members], MOST_BYTES)
        members = members[: len(fitting)]
    else:
        members = [each for each in queued if each.batch == due.batch]
    leader = max(members, key=lambda member: (member.position, member.seq))
    if leader.seq != due.batch:
        tx.batch("form_batch", [(member.seq,) for member in members], id=leader.seq)
        if due.batch and (act := _act_of(tx, due.batch)):
            _hold_for_repeat(tx, members, act)
            return None
    if leader.seq != seq:
        work.step_back(tx, row)
        work.promote(tx, leader.seq)
    return leader.seq


def _act_of(tx: Transaction, leader: int) -> str | None:
    """An act of a cancelled leader's that the next one would repeat."""
    for record in journal.read(tx, leader).values():
        is_keyed = record.kind == EFFECT and msgspec.json.decode(record.value)[2]
        if record.kind in (EFFECT, CALLS) and not is_keyed:
            return describe(record.key)
    return None


def _hold_for_repeat(tx: Transaction, members: list[_Queued], act: str) -> None:
    reason = (
        f"the latest message of its debounced batch was cancelled after {act}; "
        "resume to handle the rest, which repeats that, or cancel them too"
    )
    problem, cases = Problem("diverged", ("batch", str(members[0].batch)), reason), []
    for row in work.load_all(tx, [(member.seq,) for member in members]):
        [(subject, block)] = tx.run("batch_headers", seq=row.seq)
        cases.append(Case(row, headers.read(subject, block), problem))
    incidents.hold(tx, cases)


def earlier_messages(tx: Transaction, claim: Claim) -> list[Row]:
    """The subject, headers and body of the others in a leader's batch, oldest first."""
    return tx.run("earlier_bodies", serial=claim.serial, id=claim.batch, seq=claim.seq)


def commit_earlier(tx: Transaction, leader: Completion) -> None:
    for seq in _earlier(tx, leader.claim):
        work.commit_with(tx, work.load(tx, seq), leader)


def hold_earlier(tx: Transaction, claim: Claim) -> None:
    leader: Work = work.load(tx, claim.seq)
    if leader.incident:
        rows = work.load_all(tx, [(seq,) for seq in _earlier(tx, claim)])
        holds = [work.Hold(row, leader.incident, leader.reason or "") for row in rows]
        for held in work.hold(tx, holds):
            incidents.answer_held(tx, held.work.reply, held.incident, held.reason)


def _earlier(tx: Transaction, claim: Claim) -> list[int]:
    rows = tx.run("earlier_in_batch", serial=claim.serial, id=claim.batch, seq=claim.seq)
    return [seq for (seq,) in rows]
