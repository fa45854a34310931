"""Recording what an attempt did. Every write here is fenced by the attempt's claim."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple, TypeVar

import msgspec

from fiamme.bus.ledger.database import Conflict
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.ledger.user_sql import Statement
from fiamme.protocols.lifecycle import Outcome
from fiamme.protocols.wire.outgoing import Outgoing
from fiamme.protocols.wire.verdicts import Verdict

from . import batches, journal, outbox, sessions, verdicts, work
from .incidents import Case, Problem
from .journal import Entries
from .sessions import UsageDelta
from .work import Claim, Completion, Work

R = TypeVar("R")


class Success(msgspec.Struct, gc=False):
    completion: Completion
    entries: Entries | None
    reentry: bool
    """The message re-entered a handler, and the handler published."""
    messages: list[Outgoing]
    statements: Sequence[Statement]


class Failure(NamedTuple):
    """An attempt whose message has a problem of its own, or whose session may not go on."""

    claim: Claim
    entries: Entries | None
    cause: Problem | verdicts.Stop | None
    failed: bool
    heard: list[Verdict]


def commit(tx: Transaction, successes: list[Success]) -> list[bool]:
    """Inbox mark, outbox rows, users' writes and counters. False where the claim was lost."""
    committed = _commit_with_statements(tx, successes)
    deltas, entries = [], []
    for success, ours in zip(successes, committed, strict=True):
        envelope = success.completion.claim.envelope
        deltas.append(delta := UsageDelta(envelope, int(ours), int(ours and success.reentry)))
        if success.entries:
            _count(success.entries, delta, ours=ours)
        if not ours:
            continue
        if success.completion.claim.batch:
            batches.commit_earlier(tx, success.completion)
        if success.messages:
            outbox.add(tx, *success.messages)
        if success.entries:
            entries.append(success.entries)
    journal.write(tx, entries)
    sessions.add_usage(tx, deltas)
    for success, ours in zip(successes, committed, strict=True):
        if ours and success.completion.ending is not None:
            verdicts.end(tx, success.completion.claim.envelope, success.completion.ending)
    sessions.refresh_at_commit(tx, [d.envelope for d in deltas if d.envelope.chain.hop])
    return committed


def _commit_with_statements(tx: Transaction, successes: list[Success]) -> list[bool]:
    """Users' statements run only under a current fence, and before any lock of ours is taken."""
    with_sql = [success for success in successes if success.statements]
    current = work.current(tx, [success.completion.claim for success in with_sql])
    ran = list(compress(with_sql, current))
    tx.change([statement for success in ran for statement in success.statements])
    tx.reserve(sum([len(success.messages) for success in successes]))
    committed = work.commit(tx, [success.completion for success in successes])
    if with_sql and current != list(compress(committed, [s.statements for s in successes])):
        raise Conflict  # a claim was lost just now, so its statements are undone
    return committed


def fenced(
    tx: Transaction, claim: Claim, entries: Entries | None, logic: Callable[[Transaction, Work], R]
) -> R | None:
    """Write the entries and run `logic`, or return None if the claim was lost."""
    [row] = save(tx, [(claim, entries)])
    return logic(tx, row) if row else None


def hold(tx: Transaction, failures: list[Failure]) -> list[Outcome | None]:
    """Hold many messages in a few statements. None where the claim was lost."""
    rows = save(tx, [(each.claim, each.entries) for each in failures])
    cases, stopped = [], []
    for row, (claim, _, cause, failed, heard) in zip(rows, failures, strict=True):
        if row and isinstance(cause, Problem):
            cases.append(Case(row, claim.envelope, cause, failed))
        elif row and not isinstance(cause, Problem):
            stopped.append(verdicts.Stopped(row, claim, heard, cause))
    outcomes = verdicts.hold_unless_cancelled(tx, cases) | verdicts.stop_all(tx, stopped)
    for row, (claim, *_) in zip(rows, failures, strict=True):
        if row and claim.batch and outcomes[row.seq] is Outcome.HELD:
            batches.hold_earlier(tx, claim)
    return [outcomes[row.seq] if row else None for row in rows]


def checkpoint(tx: Transaction, attempts: list[tuple[Claim, Entries | None]]) -> list[bool]:
    """Write the entries of many attempts in one round trip. False where the claim was lost."""
    owned = work.keep(tx, [claim for claim, _ in attempts])
    _write_entries(tx, attempts, owned)
    return owned


def save(tx: Transaction, attempts: list[tuple[Claim, Entries | None]]) -> list[Work | None]:
    """Like `checkpoint`, but it reads the messages' rows. None where the claim was lost."""
    rows = work.owned(tx, [claim for claim, _ in attempts])
    _write_entries(tx, attempts, [row is not None for row in rows])
    return rows


def _write_entries(
    tx: Transaction, attempts: list[tuple[Claim, Entries | None]], owned: list[bool]
) -> None:
    deltas, kept = [], []
    for (claim, entries), ours in zip(attempts, owned, strict=True):
        deltas.append(delta := UsageDelta(claim.envelope))
        if entries:
            _count(entries, delta, ours=ours)
            if ours:
                kept.append(entries)
    journal.write(tx, kept)
    sessions.add_usage(tx, deltas)
    sessions.refresh_at_commit(tx, [claim.envelope for claim, _ in attempts])


def _count(entries: Entries, delta: UsageDelta, *, ours: bool) -> None:
    """Money counts even if the worker that spent it has lost its claim."""
    delta.tokens, delta.cost, delta.spent = entries.tokens, entries.cost, entries.spent
    if ours:
        delta.reentries += entries.reentries
