"""The outbox table: messages that are committed, and that the broker may not have yet."""

from fiamme.bus.ledger.transaction import Transaction, within_budget
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.notices import Answer
from fiamme.protocols.wire.outgoing import Outgoing, answer_to
from fiamme.protocols.wire.verdicts import blocking_verdict

from . import sessions
from .events import RowsToSend, wake
from .tenants import shut_out_first_release


def add(tx: Transaction, *messages: Outgoing) -> None:
    tx.defer(_insert, list(messages))


def answer(tx: Transaction, tokens: str | None, outcome: Answer) -> None:
    """Send `outcome` to each caller that waits. Spaces separate the callers' tokens."""
    if tokens:
        add(tx, *(answer_to(token, outcome) for token in tokens.split()))


def _insert(tx: Transaction, messages: list[Outgoing]) -> None:
    rows, ours = [], []
    # A caller that has its answer can rely on the handler's messages being in the broker.
    messages.sort(key=lambda message: message.internal)
    for seq, m in zip(tx.allocate(len(messages)), messages, strict=True):
        if not m.delay:
            ours.append((seq, m))
        owner, due = None if m.delay else tx.owner, tx.now + m.delay
        rows.append(
            (seq, owner, due, m.agent, m.session, int(m.internal), m.subject, m.headers, m.body)
        )
    tx.batch("insert_outbox", rows)
    tx.events.append(RowsToSend(ours))
    if len(ours) < len(rows):
        wake(tx)


def take_due(tx: Transaction, count: int, size: int) -> list[Outgoing]:
    """Claim the rows that nobody is sending: delayed, staged, or left by a dead worker.

    Returns those that were in the outbox.
    """
    due_sizes = tx.send("due_outbox", now=tx.now, limit=count)
    staged = within_budget(tx.run("staged_sizes", limit=count), size)
    due = within_budget(due_sizes(), size)
    taken = {
        seq: Outgoing(subject, block, body, bool(internal))
        for seq, subject, block, body, internal in tx.batch("take_outbox", due, owner=tx.owner)
    }
    tx.events.append(RowsToSend([(seq, taken[seq]) for (seq,) in due]))
    tx.reserve(len(staged))
    rows = sorted(tx.batch("take_staged", staged))
    staged = within_budget(tx.run("staged_v2_sizes", limit=count), size)
    if staged and shut_out_first_release(tx):
        rows += sorted(tx.batch("take_staged_v2", staged))
    for _, session, subject, block, body in rows:
        add(tx, Outgoing(subject, block, body, session=session))
    return list(taken.values())


def give_back(tx: Transaction, refusals: dict[int, str | None], delay: float) -> None:
    """`refusals` has each row's number, and the broker's reason if it refused the message."""
    rows = tx.batch("defer_outbox", list(refusals.items()), due=tx.now + delay)
    refused = [
        (seq, session, headers.read(subject, block))
        for seq, session, subject, block, internal in rows
        if refusals[seq] and session and not internal
    ]
    in_force = sessions.verdicts_on(tx, {session for _, session, _ in refused})
    cancelled = []
    for seq, _, envelope in refused:
        verdict = blocking_verdict(in_force, envelope)
        if verdict and verdict.state == "cancelled":  # the broker might never take it
            cancelled.append(seq)
    forget(tx, [cancelled])


def forget(tx: Transaction, groups: list[list[int]]) -> list[None]:
    tx.batch("forget_outbox", [(seq,) for group in groups for seq in group])
    return [None] * len(groups)
