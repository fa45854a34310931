"""Every change of a message's state: one function for each row of `lifecycle.TRANSITIONS`.

Each write is guarded. It changes nothing unless the message still has the state and the fence
that the caller saw.
"""

from typing import NamedTuple

import msgspec

from fiamme.bus.ledger.database import Conflict, Row
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.lifecycle import State
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.outgoing import freed_notice

from . import journal, outbox
from .events import wake

QUARANTINE_AFTER_CRASHES = 2
BATCH = 500
"""How many held messages one transaction resumes or skips."""
NO_RESULT = Answer("ok", b"null", "application/json")


class Claim(msgspec.Struct, gc=False):
    """A worker's right to handle a message. It holds only while the ledger has the same fence."""

    seq: int
    fence: int
    agent: str
    envelope: Envelope
    headers: bytes
    body: bytes
    failures: int = 0
    crashes: int = 0
    serial: str | None = None
    retries: int = 0
    waited: float = 0.0
    batch: int | None = None
    """Set if it leads a debounced batch."""


class Work(NamedTuple):
    """An unfinished message, as a transaction has read it."""

    seq: int
    fence: int
    state: str
    agent: str
    id: str
    session: str
    named: int
    serial: str | None
    reply: str | None
    incident: str | None
    reason: str | None


class Completion(msgspec.Struct, gc=False):
    """What the inbox keeps of an attempt that succeeded."""

    claim: Claim
    started: float
    ending: str | None = None
    sent: str | None = None
    """JSON: the id and subject of each message that the handler published."""
    result: Answer | None = None


class Skip(NamedTuple):
    work: Work
    reason: str
    whole_session: bool = False


class Hold(NamedTuple):
    work: Work
    incident: str
    reason: str
    failed: bool = False
    """The attempt counts against the handler's `attempts`."""


def load(tx: Transaction, seq: int) -> Work:
    """The row is locked. If it has gone since the caller saw it, the transaction starts again."""
    return load_all(tx, [(seq,)])[0]


def load_all(tx: Transaction, numbers: list[Row]) -> list[Work]:
    """Like `load`. The rows come in the order of `numbers`."""
    found = {row[0]: Work(*row) for row in tx.batch("work_row", numbers)}
    if len(found) < len(numbers):
        raise Conflict
    return [found[seq] for (seq,) in numbers]


def owned(tx: Transaction, claims: list[Claim]) -> list[Work | None]:
    """Each claim's row, locked, or None for a claim that has passed to another worker."""
    rows = tx.batch("owned_work", [(claim.seq,) for claim in claims], owner=tx.owner)
    ours = {row[:2]: Work(*row) for row in rows}
    return [ours.get((claim.seq, claim.fence)) for claim in claims]


def current(tx: Transaction, claims: list[Claim]) -> list[bool]:
    """Whether each claim's fence is still the current one. It locks nothing."""
    return _found(tx, "claimed_fences", claims)


def keep(tx: Transaction, claims: list[Claim]) -> list[bool]:
    """Like `current`, but no other worker can take them over before the commit."""
    return _found(tx, "lock_claims", claims)


def _found(tx: Transaction, query: str, claims: list[Claim]) -> list[bool]:
    found = {(claim.seq, claim.fence) for claim in claims}
    if tx.optimistic and found:
        tx.assume(len(found), query, list(found))
    else:
        found = set(tx.batch(query, list(found)))
    return [(claim.seq, claim.fence) in found for claim in claims]


def admit(tx: Transaction, rows: list[Row]) -> None:
    """The rows have the columns of the query's batch."""
    tx.batch("admit_work", rows, owner=tx.owner, now=tx.now)
    if tx.concurrent:
        tx.assume(0, "admitted_elsewhere", [row[:3] for row in rows])


def claim(tx: Transaction, numbers: list[Row]) -> list[Claim]:
    """The claims come in the order of `numbers`."""
    claims = {
        seq: Claim(seq, fence, agent, headers.read(subject, block), block, *rest)
        for seq, fence, agent, subject, block, *rest in tx.batch(
            "claim_work", numbers, owner=tx.owner
        )
    }
    return [claims[seq] for (seq,) in numbers if seq in claims]


def commit(tx: Transaction, completions: list[Completion]) -> list[bool]:
    """The fence write. False where the claim was lost."""
    rows = []
    for c in completions:
        stored = (c.result.content_type, c.result.body) if c.result else (None, None)
        rows.append((c.claim.seq, c.claim.fence, c.started, c.ending, c.sent, *stored))
    finished = _finish(tx, State.CLAIMED, State.DONE, rows)
    for completion, row in zip(completions, rows, strict=True):
        if reply := finished.get(row[:2]):
            outbox.answer(tx, reply, completion.result or NO_RESULT)
    return [row[:2] in finished for row in rows]


def commit_with(tx: Transaction, work: Work, leader: Completion) -> None:
    """An earlier message of a debounced batch gets the result of the batch's leader."""
    if work.state in (State.READY, State.BLOCKED):
        result = leader.result
        stored = (result.content_type, result.body) if result else (None, None)
        row = work.seq, work.fence, leader.started, None, None, *stored
        for reply in _finish(tx, work.state, State.DONE, [row]).values():
            journal.add_event(tx, [work.seq], "debounced", session=leader.claim.envelope.session)
            outbox.answer(tx, reply, result or NO_RESULT)


def skip(tx: Transaction, work: Work, reason: str, *, whole_session: bool) -> None:
    skip_all(tx, [Skip(work, reason, whole_session)])


def skip_all(tx: Transaction, skips: list[Skip]) -> None:
    """It takes a few statements, however many messages there are."""
    dropped: dict[int, list[str]] = {}
    for seq, name in tx.batch("drop_waits", [(s.work.seq,) for s in skips if s.work.fence]):
        dropped.setdefault(seq, []).append(name)
    by_state: dict[str, dict[Row, Skip]] = {}
    for each in skips:
        if names := dropped.get(each.work.seq):
            note = f"; its wait was dropped: {', '.join(names[:5])}"
            each = each._replace(reason=each.reason + note)
        by_state.setdefault(each.work.state, {})[each.work[:2]] = each
    for state, group in by_state.items():
        rows = [(*key, None, each.reason, None, None, None) for key, each in group.items()]
        for key, reply in _finish(tx, state, State.SKIPPED, rows).items():
            work, reason, whole_session = group[key]
            if work.named:
                outbox.add(tx, freed_notice(work.id))
            answer = Answer("skipped", reason.encode(), whole_session=whole_session)
            outbox.answer(tx, reply, answer)


def _finish(tx: Transaction, source: str, target: State, rows: list[Row]) -> dict[Row, str | None]:
    """Move messages to the inbox. Gives the waiting callers of each, by its number and fence."""
    tx.batch("finish_work", rows, state=str(source), outcome=str(target), now=tx.now)
    finished = tx.batch("delete_finished", [row[:2] for row in rows], state=str(source))
    serials = [serial for _, _, serial, _ in finished if serial]
    unblock(tx, *serials, free=source in (State.CLAIMED, State.READY, State.PARKED))
    return {(seq, fence): reply for seq, fence, _, reply in finished}


def postpone(tx: Transaction, work: Work, delay: float, failure: str | None = None) -> None:
    """With a `failure`, the attempt counts against the handler's `attempts`."""
    changes = {"due": tx.now + delay, "failed": int(failure is not None), "reason": failure}
    tx.run("postpone_work", seq=work.seq, fence=work.fence, **changes)
    wake(tx)


def queue_behind(tx: Transaction, work: Work, serial: str) -> None:
    """For a message whose serial key was not known when it was admitted."""
    tx.lock("serial", serial)
    tx.run("queue_work_behind", seq=work.seq, fence=work.fence, serial=serial)
    wake(tx)


def give_back(tx: Transaction, claims: list[Claim]) -> None:
    """The messages keep their place in the queue, and no attempt is counted."""
    tx.batch("give_work_back", [(claim.seq, claim.fence) for claim in claims])
    wake(tx)


def take_back(tx: Transaction, owner: str, *, crashed: bool) -> list[int]:
    """Free every claim of a worker that is gone. Returns the messages' numbers."""
    wake(tx)
    params = {"crashed": int(crashed), "quarantine": QUARANTINE_AFTER_CRASHES}
    return [seq for (seq,) in tx.run("take_work_back", owner=owner, **params)]


def park(tx: Transaction, work: Work, due: float, waited: float) -> None:
    """The message keeps its serial key, and no attempt is counted."""
    tx.run("park_work", seq=work.seq, fence=work.fence, due=due, waited=waited, now=tx.now)


def unpark(tx: Transaction, numbers: list[Row]) -> None:
    if numbers:
        tx.batch("unpark_work", numbers, now=tx.now)
        wake(tx)


def hold(tx: Transaction, holds: list[Hold]) -> list[Hold]:
    """Gives those that took effect."""
    rows = [(*h.work[:3], h.incident, h.reason, int(h.failed)) for h in holds]
    moved = {seq for (seq,) in tx.batch("hold_work", rows)}
    held = [each for each in holds if each.work.seq in moved]
    alike: dict[tuple[str, str], list[int]] = {}
    for each in held:
        alike.setdefault((each.incident, each.reason), []).append(each.work.seq)
    for (incident, reason), numbers in alike.items():
        journal.add_event(tx, numbers, "held", incident=incident, reason=reason)
    return held


def resume(tx: Transaction, numbers: list[Row]) -> None:
    resumed = tx.batch("resume_work", numbers, now=tx.now)
    journal.add_event(tx, [seq for seq, _ in resumed], "resumed")
    unblock(tx, *{serial for _, serial in resumed if serial})
    wake(tx)


def unblock(tx: Transaction, *serials: str, free: bool = False) -> None:
    """Let a serial key's oldest message run, unless another has the key. `free` says none has."""
    tx.lock("serial", *serials)
    for serial in serials:
        tx.run("unblock_work", serial=serial, free=int(free))
        wake(tx)


def step_back(tx: Transaction, work: Work) -> None:
    """The oldest message of a debounced batch leaves its serial key to the latest."""
    tx.run("step_work_back", seq=work.seq, fence=work.fence)


def promote(tx: Transaction, seq: int) -> None:
    tx.run("promote_work", seq=seq)


def set_isolated(tx: Transaction, claim: Claim, isolated: bool) -> bool:
    """A crash counts against a quarantined message only while it is marked as isolated."""
    return bool(tx.run("set_isolated", seq=claim.seq, fence=claim.fence, isolated=int(isolated)))
