"""Recording what a handling did. Every write here is fenced by its claim."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.ledger.user_sql import Statement
from fiamme.protocols.errors import FiammeError
from fiamme.protocols.text import describe_error, printable
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.outgoing import Outgoing

from . import duplicates, sessions, verdicts
from . import work as moves
from .sessions import Charge
from .work import Claim, Work

R = TypeVar("R")


class StatementFailed(FiammeError):
    """A statement given to `ctx.db.stage` failed, or changed another number of rows."""

    def __init__(self, cause: str, sql: str) -> None:
        self.sql = printable(" ".join(sql.split()), 200)
        super().__init__(f"{cause}, in: {self.sql}")


class Notes(msgspec.Struct):
    """What a handling has done since its last write. It counts even if the attempt fails."""

    steps: list[Row] = []
    events: list[Row] = []
    reentries: int = 0
    tokens: int = 0
    cost: float = 0.0


class Success(msgspec.Struct):
    claim: Claim
    started: float
    notes: Notes | None
    reentry: bool
    """It re-entered a handler and published."""
    children: list[Outgoing]
    sent: str | None
    statements: list[Statement]
    result: Answer | None
    ending: str | None


def commit(tx: Transaction, successes: list[Success]) -> list[bool]:
    """Inbox mark, outbox rows, users' writes and counters. False where the claim was lost."""
    fences = [(success.claim.seq, success.claim.fence) for success in successes]
    unusual = {row[0]: row[1:] for row in tx.batch("unusual_claims", fences, owner=tx.owner)}
    if len({seq for seq, _ in fences}) < len(fences):
        # A worker that lost a claim and took it again can finish the message twice at once.
        return [commit(tx, [success])[0] for success in successes]
    rows, charges, committed, serials, endings = [], [], [], [], []
    for success in successes:
        claim, result = success.claim, success.result
        ours, serial, reply = unusual.get(claim.seq) or (True, None, None)
        committed.append(bool(ours))
        charge = Charge(claim.envelope, int(ours), int(ours and success.reentry))
        charges.append(charge)
        if success.notes:
            _count(success.notes, charge, ours=ours)
        if not ours:
            continue
        for statement in success.statements:
            _execute(tx, statement)
        tx.outgoing += success.children
        stored = (result.content_type, result.body) if result else (None, None)
        rows.append((claim.seq, success.started, success.ending, success.sent, *stored))
        if reply:
            moves.answer(tx, reply, result or duplicates.NOTHING)
        if serial:
            serials.append(serial)
        if success.ending is not None:
            endings.append((claim.envelope, success.ending))
    done = zip(successes, committed, strict=True)
    _write_notes(tx, [success.notes for success, ours in done if ours and success.notes])
    moves.retire(tx, "done", rows)
    sessions.charge(tx, charges)
    for serial in serials:
        moves.unblock(tx, serial)
    for envelope, reason in endings:
        verdicts.end(tx, envelope, reason)
    sessions.refresh(tx, [c.envelope for c in charges if c.envelope.chain.hop], fresh=False)
    return committed


def fenced(
    tx: Transaction, claim: Claim, notes: Notes | None, logic: Callable[[Work], R]
) -> R | None:
    """Write the notes and run `logic`, or return None if the claim was lost."""
    [work] = save(tx, [(claim, notes)])
    return logic(work) if work else None


def save(tx: Transaction, handlings: list[tuple[Claim, Notes | None]]) -> list[Work | None]:
    """Write the notes of many handlings in a few statements. None where the claim was lost."""
    works = moves.owned(tx, [claim for claim, _ in handlings])
    charges, kept = [], []
    for (claim, notes), work in zip(handlings, works, strict=True):
        charges.append(charge := Charge(claim.envelope))
        if notes:
            _count(notes, charge, ours=work is not None)
            if work:
                kept.append(notes)
    _write_notes(tx, kept)
    sessions.charge(tx, charges)
    sessions.refresh(tx, [claim.envelope for claim, _ in handlings], fresh=False)
    return works


def _count(notes: Notes, charge: Charge, *, ours: bool) -> None:
    """Money that was spent counts, even by a worker that has lost its claim."""
    charge.tokens, charge.cost = notes.tokens, notes.cost
    if ours:
        charge.reentries += notes.reentries


def _write_notes(tx: Transaction, kept: list[Notes]) -> None:
    latest = {step[:3]: step for notes in kept for step in notes.steps}
    tx.batch("write_steps", list(latest.values()))
    tx.batch("insert_events", [event for notes in kept for event in notes.events])


def _execute(tx: Transaction, statement: Statement) -> None:
    try:
        changed = tx.database.change(statement.sql, statement.params)
    except FiammeError:
        raise
    except Exception as error:
        raise StatementFailed(describe_error(error), statement.sql) from None
    if statement.expect_rows not in (None, changed):
        raise StatementFailed(f"{changed} rows changed, not {statement.expect_rows}", statement.sql)
