"""What sessions have used, and the verdicts on them."""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.loops.budgets import Usage
from fiamme.protocols.text import printable
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.verdicts import Verdict

from . import spending
from .events import UsageRead, VerdictRead
from .spending import Spent

_decode_verdict = msgspec.json.Decoder(Verdict).decode


class UsageDelta(msgspec.Struct, gc=False):
    envelope: Envelope
    messages: int = 0
    reentries: int = 0
    tokens: int = 0
    cost: float = 0.0
    spent: Sequence[Spent] = ()


def add_usage(tx: Transaction, deltas: list[UsageDelta]) -> None:
    """Many writers may share a session, so its row is written last and locked briefly."""
    tx.defer(_charge, deltas)


def _charge(tx: Transaction, deltas: list[UsageDelta]) -> None:
    rows: dict[tuple[str, float], tuple[str, float, str | None, int, int, int, int, float]] = {}
    for d in deltas:
        envelope = d.envelope
        session, begun, hop = envelope.session, envelope.chain.started, envelope.chain.hop
        row = rows.get((session, begun))
        if row is None:
            intent = printable(envelope.intent, 5000, keep="\n\t") if envelope.intent else None
            row = session, begun, intent, d.messages, d.reentries, hop, d.tokens, d.cost
        else:
            counts = row[3] + d.messages, row[4] + d.reentries, max(row[5], hop)
            row = session, begun, row[2], *counts, row[6] + d.tokens, row[7] + d.cost
        rows[session, begun] = row
    tx.batch("charge_sessions", sorted(rows.values()))
    if spent := [amount for d in deltas for amount in d.spent]:
        spending.add(tx, spent)


def lock(tx: Transaction, *sessions: str) -> None:
    """Call it before reading a verdict that decides a write."""
    tx.lock("session", *sessions)


def verdicts_on(tx: Transaction, scopes: Iterable[str]) -> dict[str, Verdict]:
    return _by_scope(tx.batch("verdicts_on", [(scope,) for scope in scopes]))


def refresh(tx: Transaction, envelopes: list[Envelope], *, fresh: bool) -> dict[str, Verdict]:
    """Tell this process the verdicts and the usage of these messages' sessions.

    `fresh` messages have just been admitted, so a session's first one has no usage to read.
    """
    return start_refresh(tx, envelopes, fresh=fresh)()


def refresh_at_commit(tx: Transaction, envelopes: list[Envelope]) -> None:
    """Like `refresh`, after this transaction's own usage, and at the cost of no round trip."""
    if envelopes:
        add_usage(tx, [])  # deferred writes run in the order of their first call
        tx.defer(_refresh_after_commit, envelopes)


def _refresh_after_commit(tx: Transaction, envelopes: list[Envelope]) -> None:
    tx.callbacks.append(start_refresh(tx, envelopes, fresh=False))


def start_refresh(
    tx: Transaction, envelopes: list[Envelope], *, fresh: bool
) -> Callable[[], dict[str, Verdict]]:
    """`refresh` in two halves, so that other queries can share its round trip."""
    scopes = {envelope.session for envelope in envelopes}
    counted = {e.session for e in envelopes if e.chain.hop} if fresh else scopes.copy()
    for envelope in envelopes:
        if envelope.chain.scopes:
            scopes.update(envelope.chain.scopes)
    # Verdicts are read first. A resume in between then only makes the usage look out of date.
    verdict_rows = tx.send("verdicts_on", [(scope,) for scope in scopes])
    usage_rows = tx.send("session_usage", [(session,) for session in counted])

    def tell() -> dict[str, Verdict]:
        verdicts = _by_scope(verdict_rows())
        tx.events += map(VerdictRead, verdicts.values())
        for session, begun, *used in usage_rows():
            generation = verdicts[session].generation if session in verdicts else 0
            tx.events.append(UsageRead(session, begun, Usage(*used), generation))
        return verdicts

    return tell


def _by_scope(rows: list[Row]) -> dict[str, Verdict]:
    return {verdict.scope: verdict for verdict in (_decode_verdict(text) for (text,) in rows)}
