"""What sessions have used, and the verdicts on them: in the ledger, and as last seen here."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.loops.budgets import Usage
from fiamme.protocols.text import printable
from fiamme.protocols.wire.envelope import Envelope
from fiamme.protocols.wire.verdicts import Verdict, obstacle

K = TypeVar("K")
V = TypeVar("V")

REMEMBERED = 20_000

_decode_verdict = msgspec.json.Decoder(Verdict).decode


class Reading(msgspec.Struct, frozen=True):
    session: str
    begun: float
    usage: Usage
    generation: int
    """Of the session's verdict when it was read. A later resume makes it out of date."""


class Charge(msgspec.Struct):
    envelope: Envelope
    messages: int = 0
    reentries: int = 0
    tokens: int = 0
    cost: float = 0.0


def charge(tx: Transaction, charges: Iterable[Charge]) -> None:
    rows: dict[tuple[str, float], tuple[str, float, str | None, int, int, int, int, float]] = {}
    for c in charges:
        envelope = c.envelope
        session, begun, hop = envelope.session, envelope.chain.started, envelope.chain.hop
        row = rows.get((session, begun))
        if row is None:
            intent = printable(envelope.intent, 5000, keep="\n\t") if envelope.intent else None
            row = session, begun, intent, c.messages, c.reentries, hop, c.tokens, c.cost
        else:
            counts = row[3] + c.messages, row[4] + c.reentries, max(row[5], hop)
            row = session, begun, row[2], *counts, row[6] + c.tokens, row[7] + c.cost
        rows[session, begun] = row
    tx.batch("charge_sessions", list(rows.values()))


def verdicts_on(tx: Transaction, scopes: Iterable[str]) -> dict[str, Verdict]:
    rows = tx.batch("verdicts_on", [(scope,) for scope in scopes])
    return {verdict.scope: verdict for verdict in (_decode_verdict(text) for (text,) in rows)}


def refresh(tx: Transaction, envelopes: list[Envelope], *, fresh: bool) -> dict[str, Verdict]:
    """Tell this process where these messages' sessions stand.

    A session's first message has no usage to read while it is `fresh`.
    """
    scopes = {envelope.session for envelope in envelopes}
    counted = {e.session for e in envelopes if e.chain.hop} if fresh else scopes.copy()
    for envelope in envelopes:
        if envelope.chain.scopes:
            scopes.update(envelope.chain.scopes)
    verdicts = verdicts_on(tx, scopes)
    tx.news += verdicts.values()
    for session, begun, *used in tx.batch("session_usage", [(session,) for session in counted]):
        generation = verdicts[session].generation if session in verdicts else 0
        tx.news.append(Reading(session, begun, Usage(*used), generation))
    return verdicts


def obstacle_among(verdicts: dict[str, Verdict], envelope: Envelope) -> Verdict | None:
    if not verdicts:
        return None
    scopes = envelope.session, *envelope.chain.scopes
    return obstacle([verdicts[scope] for scope in scopes if scope in verdicts], envelope)


class Tally(dict[str, int]):
    def add(self, session: str, change: int) -> None:
        if count := self.pop(session, 0) + change:
            self[session] = count

    @contextmanager
    def counting(self, session: str, *, when: bool) -> Iterator[None]:
        self.add(session, when)
        try:
            yield
        finally:
            self.add(session, -when)


class Standings:
    """Refreshed by every claim, step and commit, so that a queued message sees a hold in time."""

    def __init__(self) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.readings: dict[tuple[str, float], Reading] = {}
        # By session, what is under way here and so is in no reading yet.
        self.running = Tally()
        self.reentering = Tally()
        self.stopping = Tally()

    def learn(self, news: Verdict | Reading) -> None:
        if isinstance(news, Reading):
            _remember(self.readings, (news.session, news.begun), news)
        elif news.supersedes(self.verdicts.get(news.scope)):
            _remember(self.verdicts, news.scope, news)


def _remember(table: dict[K, V], key: K, value: V) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > REMEMBERED:
        for oldest in list(table)[: REMEMBERED // 4]:
            del table[oldest]
