"""Changes made inside a worker's process: shorter waits, and safeguards taken out."""

from fiamme.agents.attempt.replay import Replay
from fiamme.bus.broker import client, consumer
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import claims, leases, processes, work

ACK_WAIT = 1


def short_ack_wait():
    replace(consumer, "ACK_WAIT_SECONDS", ACK_WAIT)


def frequent_pings():
    replace(client, "PING_INTERVAL", 0.3)


def on_another_host():
    """Nobody can tell from its process id that it has died."""
    replace(processes, "this_machine", lambda: "")


def without_takeover():
    """A dead worker's messages wait for a worker that the test starts later."""
    replace(leases.Lease, "take_over", lambda lease, tx: None)


def without_inbox_check():
    def is_new(tx, arrival, known):
        claims.forget(tx, [(known.seq,)])
        return known.finished is not None

    replace(claims, "_replaces", is_new)


def without_fence():
    commit = work.commit
    replace(work, "commit", lambda tx, completions: [True for _ in commit(tx, completions)])
    replace(work, "current", lambda tx, claims: [True] * len(claims))


def without_versions():
    """Every record counts as the running code's, so a renamed effect runs again."""
    replace(Replay, "is_from_other_code", lambda replay, record: False)


def without_outbox():
    """Messages are still sent after the commit, but from memory alone."""
    _skip_query("insert_outbox")


def _skip_query(skipped):
    batch = Transaction.batch

    def others(tx, query, rows, /, **params):
        return [] if query == skipped else batch(tx, query, rows, **params)

    replace(Transaction, "batch", others)


def replace(owner, name, value):
    getattr(owner, name)  # a renamed target must not leave the patch without effect
    setattr(owner, name, value)
